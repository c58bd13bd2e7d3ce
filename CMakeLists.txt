cmake_minimum_required(VERSION 3.24)
project(reasoning_core VERSION 0.1.0 LANGUAGES CXX)

option(REASONING_CORE_SHARED "Build and install the shared library, with the C API" ON)
option(REASONING_CORE_PYTHON "Build the Python extension" OFF)
option(REASONING_CORE_TESTS "Build the C++ tests" OFF)
option(REASONING_CORE_BENCH "Build reasoning-bench" OFF)
option(REASONING_CORE_FUZZ "Build the fuzzer, with Clang" OFF)
option(REASONING_CORE_WERROR "Treat warnings as errors" OFF)
option(REASONING_CORE_UNITY "Compile each folder's sources as one unit" ON)
set(REASONING_CORE_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO if nvcc works")
set(REASONING_CORE_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Some compilers accept -std=c++20 and then fail deep inside the standard library's templates.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles([[
  #include <ranges>
  int main() { int items[1] = {}; return *std::views::reverse(items).begin(); }
]] REASONING_CORE_HAS_RANGES)
if(NOT REASONING_CORE_HAS_RANGES)
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} cannot compile "
    "C++20's <ranges>. Use at least GCC 11 or Clang 16: name it in CXX (or CLANG, for "
    "`make fuzz`), and delete ${CMAKE_BINARY_DIR}.")
endif()

# Exactness: the compiler may not fuse a multiply and an add in one loop and not in its twin.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wpedantic)
if(REASONING_CORE_WERROR)
  add_compile_options(-Werror)
endif()
if(REASONING_CORE_SANITIZE)
  add_compile_options(-fsanitize=${REASONING_CORE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${REASONING_CORE_SANITIZE})
endif()
if(REASONING_CORE_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

# Adds sources to a target, to be compiled as one unit. Most of a source's time goes to parsing and
# instantiating the same headers, so this builds several times as fast. The names in the sources'
# anonymous namespaces must then differ.
function(add_unit target unit)
  target_sources(${target} PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${unit})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${REASONING_CORE_UNITY}
                                             UNITY_BUILD_MODE GROUP)
endfunction()

include(third_party/nlohmann_json.cmake)
include(third_party/cuda.cmake)
add_subdirectory(csrc)
if(REASONING_CORE_BENCH)
  add_subdirectory(bench)
endif()
if(REASONING_CORE_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
if(REASONING_CORE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(TARGET cuda_host)
    add_subdirectory(tests/cuda)
  endif()
endif()
