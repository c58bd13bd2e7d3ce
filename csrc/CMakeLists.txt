find_package(Threads REQUIRED)

#Gives a target the core's private headers.
add_library(reasoning_core_internals INTERFACE)
target_include_directories(reasoning_core_internals INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}
                                                              ${PROJECT_SOURCE_DIR}/include)

add_library(reasoning_core STATIC
  base/digest.cpp
  base/file.cpp
  base/machine.cpp
  base/memory.cpp
  base/thread_pool.cpp
  base/utf8.cpp
  model/eagle.cpp
  model/fingerprint.cpp
  model/folder.cpp
  model/generation_config.cpp
  model/json.cpp
  model/random_tensors.cpp
  model/rope.cpp
  model/safetensors.cpp
  model/spec.cpp
  model/tensor.cpp
  model/tokenizer_files.cpp
  model/vocabulary.cpp
  model/weights.cpp
  cache/page_pool.cpp
  cache/radix_tree.cpp
  backend/attention_plan.cpp
  backend/choose.cpp
  backend/startup_check.cpp
  backend/step_plan.cpp
  backend/cpu/attention.cpp
  backend/cpu/cpu_backend.cpp
  backend/cpu/device.cpp
  backend/cpu/dispatch.cpp
  backend/cpu/packing.cpp
  backend/cpu/sampler.cpp
  tiers/disk_folder.cpp
  tiers/disk_index.cpp
  tiers/disk_store.cpp
  tiers/disk_tier.cpp
  tiers/file_system.cpp
  tiers/mover.cpp
  tiers/remote_health.cpp
  tiers/remote_link.cpp
  tiers/remote_tier.cpp
  tiers/storage.cpp
  tiers/tiers.cpp
  decode/checks.cpp
  decode/constrained_answer.cpp
  decode/landing.cpp
  decode/novelty.cpp
  decode/probe_answer.cpp
  decode/quota.cpp
  decode/run_rules.cpp
  decode/saved_tree.cpp
  decode/supervisor.cpp
  decode/text_decoder.cpp
  decode/trace.cpp
  schedule/admission.cpp
  schedule/arrivals.cpp
  schedule/run_queue.cpp
  schedule/scheduler.cpp
  schedule/step_builder.cpp
  schedule/tentative_rows.cpp
  draft/candidate_mixer.cpp
  draft/draft_model.cpp
  draft/draft_tree.cpp
  draft/speculation_policy.cpp
  draft/features.cpp
  draft/acceptance_model.cpp
  draft/speculator.cpp
  draft/step_cost.cpp
  draft/suffix.cpp
  simulate/carriers.cpp
  simulate/simulation.cpp
  simulate/worker.cpp
  engine/core.cpp
  engine/engine.cpp
  engine/forest.cpp
  engine/governing.cpp
  engine/latency_meter.cpp
  engine/load.cpp
  engine/mask_threads.cpp
  engine/node.cpp
  engine/notifier.cpp
  engine/probe.cpp
  engine/run.cpp
  engine/step_work.cpp)
add_library(reasoning_core::reasoning_core ALIAS reasoning_core)
target_compile_features(reasoning_core PUBLIC cxx_std_20)
target_include_directories(reasoning_core PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(reasoning_core PRIVATE reasoning_core_internals nlohmann_json::nlohmann_json
                                             Threads::Threads)
#Parsing these is much of each source's time.
target_precompile_headers(reasoning_core PRIVATE <algorithm> <chrono> <cmath> <deque> <filesystem>
  <functional> <map> <memory> <mutex> <optional> <span> <sstream> <unordered_map> <variant> <vector>)

#Compiles `source` into `target` for one instruction set, with the flags that follow.The source
#defines one symbol, RC_ISA_TABLE, which is named < name> _ < isa>.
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
    add_isa_build(${target} ${name} ${source} avx2 -mavx2 -mfma -mf16c -mprfchw)
    add_isa_build(${target} ${name} ${source} avx512 -mavx512f -mavx512dq -mfma -mf16c -mprfchw)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_isa_build(${target} ${name} ${source} neon)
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
  add_library(bindings OBJECT bindings/engine.cpp bindings/governors.cpp bindings/grammar.cpp
                              bindings/handles.cpp bindings/inspection.cpp bindings/module.cpp
                              bindings/remote.cpp bindings/simulate.cpp bindings/training.cpp
                              bindings/values.cpp)
  target_link_libraries(bindings PRIVATE pybind11::module reasoning_core_internals)
  target_precompile_headers(bindings PRIVATE bindings/bindings.h)
  target_compile_options(bindings PRIVATE -O1)  # Nothing here runs for each token, and it builds faster.
  pybind11_add_module(_core NO_EXTRAS $<TARGET_OBJECTS:bindings>)
#The process may hold another CUDA runtime, such as PyTorch's.
  target_link_libraries(_core PRIVATE reasoning_core ${CMAKE_DL_LIBS} -Wl,--exclude-libs,ALL)
  if(SKBUILD)
    install(TARGETS _core LIBRARY DESTINATION reasoning_core COMPONENT python EXCLUDE_FROM_ALL)
  endif()
endif()
