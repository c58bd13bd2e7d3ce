add_executable(reasoning-bench host_workloads.cpp limit_meter.cpp main.cpp model_workloads.cpp report.cpp)
add_isa_builds(reasoning-bench probes probes.cpp)
target_link_libraries(reasoning-bench PRIVATE reasoning_core reasoning_core_internals
                                              nlohmann_json::nlohmann_json)
