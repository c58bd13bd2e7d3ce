// Options go into the core as objects, whose fields Python sets by name.
#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/fail.h"
#include "bindings/bindings.h"

namespace reasoning_core::python {
namespace {

// Python sees an enum as a string. `words` has one for each of its values, in their order.
template <class Type, class Options, class Enum>
void def_choice(Type& type, const char* name, Enum Options::* field,
                const std::vector<std::string>& words) {
  type.def_property(
      name, [=](const Options& options) { return words.at(static_cast<int>(options.*field)); },
      [=](Options& options, const std::string& word) {
        const auto found = std::ranges::find(words, word);
        if (found == words.end()) fail(ErrorCode::kArgument, name, " cannot be ", word);
        options.*field = static_cast<Enum>(found - words.begin());
      });
}

// Python sees a path as bytes, in the file system's encoding.
void def_path(py::class_<EngineOptions>& type, const char* name,
              std::filesystem::path EngineOptions::* field) {
  type.def_property(
      name, [=](const EngineOptions& options) { return py::bytes(options.*field); },
      [=](EngineOptions& options, const std::string& path) { options.*field = path; });
}

void bind_engine_options(py::module_& module) {
  py::class_<EngineOptions> type(module, "EngineOptions");
  type.def(py::init<>())
      .def_readwrite("device", &EngineOptions::device)
      .def_readwrite("threads", &EngineOptions::threads)
      .def_readwrite("kv_cache_bytes", &EngineOptions::kv_cache_bytes)
      .def_readwrite("host_cache_bytes", &EngineOptions::host_cache_bytes)
      .def_readwrite("host_numa_node", &EngineOptions::host_numa_node)
      .def_readwrite("disk_cache_bytes", &EngineOptions::disk_cache_bytes)
      .def_readwrite("remote_timeout_seconds", &EngineOptions::remote_timeout_seconds)
      .def_readwrite("prefill_chunk", &EngineOptions::prefill_chunk)
      .def_readwrite("max_batch", &EngineOptions::max_batch)
      .def_readwrite("load_policy", &EngineOptions::load_policy)
      .def_readwrite("max_queue", &EngineOptions::max_queue);
  const std::vector<std::string> precisions{"auto", "int8", "int4"};
  def_choice(type, "weights", &EngineOptions::weights, precisions);
  def_choice(type, "kv_dtype", &EngineOptions::kv_dtype, precisions);
  def_choice(type, "draft_weights", &EngineOptions::draft_weights, precisions);
  def_choice(type, "operands", &EngineOptions::operands, {"auto", "float16", "bfloat16"});
  def_choice(type, "speculation", &EngineOptions::speculation, {"auto", "off", "suffix", "draft"});
  def_path(type, "disk_cache", &EngineOptions::disk_cache);
  def_path(type, "draft", &EngineOptions::draft);
  def_path(type, "adapter", &EngineOptions::adapter);
}

void bind_sampling_options(py::module_& module) {
  py::class_<SamplingOptions> sampling(module, "SamplingOptions");
#define RC_BIND(type, name, ...) sampling.def_readwrite(#name, &SamplingOptions::name);
  RC_SAMPLING_NUMBERS(RC_BIND)
#undef RC_BIND
  sampling.def_readwrite("logit_bias", &SamplingOptions::logit_bias);
}

void bind_run_options(py::module_& module) {
  py::class_<RunOptions, std::shared_ptr<RunOptions>> type(module, "RunOptions");
  def_choice(type, "stop_scope", &RunOptions::stop_scope, {"answer", "all"});
  def_choice(type, "logprobs_mode", &RunOptions::logprobs_mode, {"raw", "processed"});
  type.def_readwrite("sampling", &RunOptions::sampling)
      .def_readwrite("max_tokens", &RunOptions::max_tokens)
      .def_readwrite("min_tokens", &RunOptions::min_tokens)
      .def_readwrite("ignore_eos", &RunOptions::ignore_eos)
      .def_readwrite("seed", &RunOptions::seed)
      .def_readwrite("stop", &RunOptions::stop)
      .def_readwrite("stop_token_ids", &RunOptions::stop_token_ids)
      .def_readwrite("keep_stop", &RunOptions::keep_stop)
      .def_readwrite("keep_special_tokens", &RunOptions::keep_special_tokens)
      .def_readwrite("top_logprobs", &RunOptions::top_logprobs)
      .def_readwrite("prompt_logprobs", &RunOptions::prompt_logprobs)
      .def("constrain",
           [](RunOptions& options, std::shared_ptr<Constraint> constraint) {
             options.constraint = std::move(constraint);
           })
      .def_readwrite("constrains_headers", &RunOptions::constrains_headers)
      .def_readwrite("signals", &RunOptions::signals)
      .def_readwrite("routed_experts", &RunOptions::routed_experts)
      .def_readwrite("thinking", &RunOptions::thinking)
      .def_readwrite("step", &RunOptions::step)
      .def_readwrite("governors", &RunOptions::governors)
      .def_readwrite("priority", &RunOptions::priority);
}

}  // namespace

void bind_options(py::module_& module) {
  bind_engine_options(module);
  bind_sampling_options(module);
  bind_run_options(module);
}

}  // namespace reasoning_core::python
