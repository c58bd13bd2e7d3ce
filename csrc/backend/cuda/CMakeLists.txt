# Host code needs only CUDA's headers, so that it can also be linked with the emulator.
if(CUDA_HEADERS)
  add_library(cuda_headers INTERFACE)
  target_include_directories(cuda_headers SYSTEM INTERFACE ${CUDA_HEADERS})
  add_library(cuda_host OBJECT)
  add_unit(cuda_host host attention.cpp attention_schedule.cpp device.cpp device_loading.cpp
                          exchange.cpp gpu.cpp launcher.cpp packing.cpp products.cpp recurrence.cpp
                          router.cpp runtime.cpp sampler.cpp shard.cpp shard_loading.cpp share.cpp
                          step_io.cpp weight_memory.cpp)
  target_link_libraries(cuda_host PRIVATE reasoning_core_internals cuda_headers)
endif()

set(kernels attention kv_write matmul recurrence routing rowwise sampling warpgroup_attention
            warpgroup_matmul wide_attention)
list(TRANSFORM kernels REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/kernels/\\0.cu")
set_property(GLOBAL PROPERTY REASONING_CORE_CUDA_KERNELS ${kernels})

if(NOT CUDA_COMPILER)
  target_sources(reasoning_core PRIVATE absent.cpp)
  return()
endif()

# Exactness: without -fmad=false, two copies of an unrolled loop might round differently.
set(flags -ccbin ${CMAKE_CXX_COMPILER} -std=c++20 -O3 -fmad=false --expt-relaxed-constexpr
          -Xcompiler=-fPIC,-fvisibility=hidden,-Wno-psabi
          -Xptxas=-warn-spills,-warn-lmem-usage -I${PROJECT_SOURCE_DIR}/csrc
          -I${PROJECT_SOURCE_DIR}/include)
if(REASONING_CORE_WERROR)
  list(APPEND flags -Werror=all-warnings -Xptxas=-Werror)
endif()
foreach(source ${kernels})
  get_filename_component(name ${source} NAME)
  if(name MATCHES "^warpgroup_")  # These use instructions that no other GPU has, earlier or later.
    set(targets -gencode=arch=compute_90a,code=sm_90a)
  else()
    set(targets -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=[sm_90,compute_90])
  endif()
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  add_custom_command(OUTPUT ${object}
    COMMAND ${CUDA_COMPILER} ${flags} ${targets} -MD -MF ${object}.d -c ${source} -o ${object}
    DEPENDS ${source} DEPFILE ${object}.d COMMENT "Building CUDA object ${name}.o" VERBATIM)
  list(APPEND objects ${object})
endforeach()
add_library(cuda_kernels STATIC ${objects})
set_target_properties(cuda_kernels PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(cuda_kernels INTERFACE CUDA::cudart_static)
target_sources(reasoning_core PRIVATE $<TARGET_OBJECTS:cuda_host>)
target_link_libraries(reasoning_core PRIVATE cuda_kernels)
