# Against an installed copy: cmake -S examples/embed -B build/embed -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.24)
project(embed LANGUAGES C CXX)

find_package(reasoning_core 0.1 REQUIRED)

add_executable(stream stream.c)
target_link_libraries(stream PRIVATE reasoning_core::reasoning_core)

add_executable(search search.cpp)
target_link_libraries(search PRIVATE reasoning_core::reasoning_core)
