find_package(Threads REQUIRED)

# Gives a target the core's private headers.
add_library(reasoning_core_internals INTERFACE)
target_include_directories(reasoning_core_internals INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}
                                                              ${PROJECT_SOURCE_DIR}/include)

add_library(reasoning_core STATIC)

# Every source in these folders belongs to the core, so a new file needs no line here.
function(add_folders unit)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  add_unit(reasoning_core ${unit} ${sources})
endfunction()
add_folders(model base model model/families)
add_folders(backend backend backend/cpu)
add_folders(memory cache tiers schedule)
add_folders(decode decode)
add_folders(draft draft simulate)
add_folders(engine engine)

# model/checkpoint.cpp learns from this list which families there are.
file(GLOB families CONFIGURE_DEPENDS model/families/*.cpp)
list(TRANSFORM families REPLACE "^.*/(.+)\\.cpp$" "RC_FAMILY(\\1)")
list(JOIN families "\n" families)
file(CONFIGURE OUTPUT generated/model/family_list.inc CONTENT "${families}\n")
target_include_directories(reasoning_core PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

add_library(reasoning_core::reasoning_core ALIAS reasoning_core)
target_compile_features(reasoning_core PUBLIC cxx_std_20)
target_include_directories(reasoning_core PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(reasoning_core PRIVATE reasoning_core_internals nlohmann_json::nlohmann_json
                                             Threads::Threads)

# Compiles `source` into `target` for one instruction set, with the flags that follow. The source
# defines one symbol, RC_ISA_TABLE, which is named <name>_<isa>.
function(add_isa_build target name source isa)
  string(TOUPPER ${isa} upper)
  add_library(${name}_${isa} OBJECT ${source})
  target_link_libraries(${name}_${isa} PRIVATE reasoning_core_internals)
  target_compile_definitions(${name}_${isa} PRIVATE RC_ISA_${upper} RC_ISA_NAME="${isa}"
                                                    RC_ISA_TABLE=${name}_${isa})
  target_compile_options(${name}_${isa} PRIVATE ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${name}_${isa}>)
endfunction()

function(add_isa_builds target name source)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    set(avx2 -mavx2 -mfma -mf16c -mprfchw)
    set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw)
    add_isa_build(${target} ${name} ${source} avx2 ${avx2})
    add_isa_build(${target} ${name} ${source} avxvnni ${avx2} -mavxvnni)
    add_isa_build(${target} ${name} ${source} avx512 ${avx512})
    add_isa_build(${target} ${name} ${source} avx512vnni ${avx512} -mavx512vnni)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_isa_build(${target} ${name} ${source} neon)
    add_isa_build(${target} ${name} ${source} neondot -march=armv8.2-a+dotprod)
  endif()
  add_isa_build(${target} ${name} ${source} portable)
endfunction()

add_isa_builds(reasoning_core kernels backend/cpu/kernels/table.cpp)

add_subdirectory(backend/cuda)
if(REASONING_CORE_SHARED)
  add_subdirectory(c_api)
endif()

if(REASONING_CORE_PYTHON)
  include(${PROJECT_SOURCE_DIR}/third_party/pybind11.cmake)
  add_library(bindings OBJECT)
  file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
  add_unit(bindings bindings ${sources})
  target_link_libraries(bindings PRIVATE pybind11::module reasoning_core_internals)
  target_compile_options(bindings PRIVATE -O1)  # Nothing here runs for each token, and it builds faster.
  pybind11_add_module(_core NO_EXTRAS $<TARGET_OBJECTS:bindings>)
  # The process may hold another CUDA runtime, such as PyTorch's.
  target_link_libraries(_core PRIVATE reasoning_core ${CMAKE_DL_LIBS} -Wl,--exclude-libs,ALL)
  if(SKBUILD)
    install(TARGETS _core LIBRARY DESTINATION reasoning_core COMPONENT python EXCLUDE_FROM_ALL)
  endif()
endif()
