include(${PROJECT_SOURCE_DIR}/third_party/doctest.cmake)

# Test code runs once, so optimising it would take longer than it saves. The float64 model and the
# fake backend do most of the tests' own work, and are optimised.
function(add_test_unit target unit)
  add_unit(${target} ${unit} ${ARGN})
  target_compile_options(${target} PRIVATE -O0)
endfunction()
set_source_files_properties(reference_model.cpp fake_backend.cpp PROPERTIES COMPILE_OPTIONS -O2)

add_library(test_support OBJECT main.cpp reference_model.cpp)
add_test_unit(test_support conformance test_conformance.cpp test_draft_conformance.cpp
                                       test_hybrid_conformance.cpp test_mixture_conformance.cpp
                                       test_quantised_conformance.cpp test_training_conformance.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC reasoning_core reasoning_core_internals doctest::doctest)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

add_executable(core_tests fake_backend.cpp)
add_test_unit(core_tests models test_base.cpp test_cpu_backend.cpp test_fingerprint.cpp
                                test_quantise.cpp test_sampler.cpp test_soak.cpp test_speculation.cpp)
add_test_unit(core_tests memory test_checkpoints.cpp test_disk.cpp test_fairness.cpp test_remote.cpp
                                test_scheduling.cpp test_tiers.cpp test_tree.cpp test_tree_property.cpp
                                test_control.cpp)
add_test_unit(core_tests text test_constraint.cpp test_governors.cpp test_landing.cpp
                              test_markers.cpp test_reply_formats.cpp test_saved_tree.cpp test_text.cpp
                              test_thinking.cpp)
target_link_libraries(core_tests PRIVATE test_support)
target_compile_definitions(core_tests PRIVATE FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")

# The portable operations in AVX-512's shapes, so that its tiles and layouts run on any machine.
add_isa_build(core_tests kernels ${PROJECT_SOURCE_DIR}/csrc/backend/cpu/kernels/table.cpp wide
              -Wno-psabi -O1)

add_test(NAME core_tests COMMAND core_tests)

# For the Python tests.
add_library(head_probe_main OBJECT head_probe.cpp)
target_link_libraries(head_probe_main PUBLIC reasoning_core reasoning_core_internals)
add_executable(head_probe)
target_link_libraries(head_probe PRIVATE head_probe_main)
