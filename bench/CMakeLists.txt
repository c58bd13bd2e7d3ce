add_executable(reasoning-bench)
add_unit(reasoning-bench bench host_workloads.cpp length_workloads.cpp limit_meter.cpp main.cpp
                               model_workloads.cpp report.cpp)
add_isa_builds(reasoning-bench probes probes.cpp)
target_link_libraries(reasoning-bench PRIVATE reasoning_core reasoning_core_internals
                                              nlohmann_json::nlohmann_json)

add_executable(reasoning-replay replay.cpp)
target_link_libraries(reasoning-replay PRIVATE reasoning_core reasoning_core_internals)

if(CUDA_COMPILER)
  add_library(gpu_bench OBJECT gpu/main.cpp)
  target_include_directories(gpu_bench PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(gpu_bench PUBLIC reasoning_core reasoning_core_internals cuda_headers)
  add_executable(reasoning-gpu-bench)
  target_link_libraries(reasoning-gpu-bench PRIVATE gpu_bench)
endif()
