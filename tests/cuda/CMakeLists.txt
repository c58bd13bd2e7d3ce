# The emulator and the kernels built for it. As objects they come first on the link line, so that
# nothing is taken from nvcc's kernels or from cudart.
get_property(kernels GLOBAL PROPERTY REASONING_CORE_CUDA_KERNELS)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
set_source_files_properties(${kernels} test_emulator.cpp PROPERTIES COMPILE_OPTIONS
  "-O2;-fno-strict-aliasing;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
add_library(emulator OBJECT ${kernels} emulator/fiber.cpp)
add_unit(emulator emulator emulator/hopper.cpp emulator/instructions.cpp emulator/memory.cpp
                           emulator/runtime.cpp emulator/streams.cpp emulator/threads.cpp)
target_include_directories(emulator BEFORE PUBLIC emulator/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(emulator PUBLIC reasoning_core reasoning_core_internals cuda_headers)
target_sources(emulator INTERFACE $<TARGET_OBJECTS:cuda_host>)
# Switching stacks by hand is what a shadow stack forbids.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_compile_options(emulator PRIVATE -fcf-protection=none)
endif()

# What runs both on the emulator and on a GPU.
add_library(cuda_conformance OBJECT)
add_test_unit(cuda_conformance kernels test_kernels.cpp test_shards.cpp test_tiles.cpp)
target_include_directories(cuda_conformance PUBLIC ${PROJECT_SOURCE_DIR}/bench)
target_link_libraries(cuda_conformance PUBLIC test_support cuda_headers)

add_executable(emulated_cuda_tests test_emulator.cpp)
add_test_unit(emulated_cuda_tests host test_counts.cpp test_host.cpp test_soak.cpp test_training.cpp)
target_link_libraries(emulated_cuda_tests PRIVATE emulator cuda_conformance test_support)
if(CMAKE_CROSSCOMPILING)  # Under qemu the whole suite takes 18 minutes.
  set(cases "--test-case=the emulator*,*fragments*,every kernel*,prefill*,a tap*")
endif()
add_test(NAME emulated_cuda_tests COMMAND emulated_cuda_tests ${cases})

set(CUTE_HEADERS ${PROJECT_SOURCE_DIR}/build/cutlass/cutlass_library/source/include)
if(EXISTS ${CUTE_HEADERS}/cute)
  target_sources(emulated_cuda_tests PRIVATE test_layouts.cpp)
  list(TRANSFORM CUDA_HEADERS APPEND /cccl OUTPUT_VARIABLE cccl)
  target_include_directories(emulated_cuda_tests SYSTEM PRIVATE ${CUTE_HEADERS} ${cccl})
else()
  message(WARNING "CuTe is not in build/cutlass, so the emulator's layouts are not checked")
endif()

if(CUDA_COMPILER)
  add_executable(gpu_tests)
  add_test_unit(gpu_tests gpu test_gpu.cpp)
  target_link_libraries(gpu_tests PRIVATE cuda_conformance test_support)
endif()

# For the Python tests.
add_executable(emulated_head_probe)
target_link_libraries(emulated_head_probe PRIVATE emulator head_probe_main)
if(TARGET gpu_bench)
  add_executable(emulated_gpu_bench)
  target_link_libraries(emulated_gpu_bench PRIVATE emulator gpu_bench)
endif()
if(TARGET bindings)
  add_library(emulated_core MODULE $<TARGET_OBJECTS:bindings>)
  target_link_libraries(emulated_core PRIVATE emulator)
endif()
