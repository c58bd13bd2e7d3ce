include(${PROJECT_SOURCE_DIR}/third_party/doctest.cmake)

add_library(test_support OBJECT main.cpp reference_model.cpp test_conformance.cpp
                                test_draft_conformance.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC reasoning_core reasoning_core_internals doctest::doctest)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

add_executable(core_tests
  fake_backend.cpp
  test_base.cpp
  test_constraint.cpp
  test_cpu_backend.cpp
  test_disk.cpp
  test_fairness.cpp test_governors.cpp
  test_landing.cpp
  test_markers.cpp
  test_remote.cpp
  test_sampler.cpp
  test_saved_tree.cpp
  test_scheduling.cpp
  test_soak.cpp
  test_speculation.cpp
  test_text.cpp
  test_thinking.cpp
  test_tiers.cpp
  test_tree.cpp
  test_tree_property.cpp)
target_link_libraries(core_tests PRIVATE test_support)
target_precompile_headers(core_tests PRIVATE support.h)
target_compile_definitions(core_tests PRIVATE FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")

# The portable operations in AVX-512's shapes, so that its tiles and layouts run on any machine.
add_isa_build(core_tests kernels ${PROJECT_SOURCE_DIR}/csrc/backend/cpu/kernels/table.cpp wide
              -Wno-psabi)

add_test(NAME core_tests COMMAND core_tests)

# For the Python tests.
add_library(head_probe_main OBJECT head_probe.cpp)
target_link_libraries(head_probe_main PUBLIC reasoning_core reasoning_core_internals)
add_executable(head_probe)
target_link_libraries(head_probe PRIVATE head_probe_main)
