add_executable(fuzz fuzz.cpp)
target_include_directories(fuzz PRIVATE ../cpp)
target_link_libraries(fuzz PRIVATE reasoning_core reasoning_core_internals nlohmann_json::nlohmann_json)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
