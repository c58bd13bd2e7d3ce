#include <chrono>
#include <utility>

#include "bindings/values.h"

namespace reasoning_core::python {
namespace {

using Tokens = std::vector<Token>;

Precision precision(bool int8) { return int8 ? Precision::kInt8 : Precision::kAuto; }

// `folder` is in the file system's encoding.
std::unique_ptr<Engine> load(const std::string& folder, const std::string& device,
                             bool int8_weights, bool int8_kv, std::optional<int> threads,
                             std::optional<std::size_t> kv_cache_bytes,
                             std::optional<int> prefill_chunk, int max_batch,
                             const py::function& warn) {
  WithoutGil released;
  // Not every time, since taking the GIL from a busy thread costs 5 ms.
  auto next_check = std::chrono::steady_clock::now();
  const auto check_signals = [&] {
    if (std::chrono::steady_clock::now() < next_check) return;
    released.check_signals();
    next_check = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
  };
  const auto on_warning = [&](const std::string& message) {
    released.with_gil([&] { warn(message); });
  };
  return std::make_unique<Engine>(folder, EngineOptions{.device = device,
                                                        .weights = precision(int8_weights),
                                                        .kv_dtype = precision(int8_kv),
                                                        .threads = threads,
                                                        .kv_cache_bytes = kv_cache_bytes,
                                                        .prefill_chunk = prefill_chunk,
                                                        .max_batch = max_batch,
                                                        .while_loading = check_signals,
                                                        .on_warning = on_warning});
}

std::vector<Run> generate(Engine& engine, std::vector<std::pair<Tokens, std::uint64_t>> indexed,
                          const RunOptions& options, const std::string& cache_namespace) {
  std::vector<Prompt> prompts;
  prompts.reserve(indexed.size());
  for (auto& [tokens, index] : indexed) prompts.push_back({std::move(tokens), index});
  return engine.generate(prompts, options, cache_namespace);
}

}  // namespace

void bind_engine(py::module_& module) {
  py::class_<Engine>(module, "Engine")
      .def(py::init(&load))
      .def(
          "open_tree",
          [](Engine& self, const Tokens& prompt, const std::string& cache_namespace, int priority) {
            return self.open_tree(prompt, cache_namespace, priority);
          },
          ReleasesGil())
      .def(
          "expand",
          [](Engine& self, const std::vector<Node>& nodes, int count, const RunOptions& options,
             std::uint64_t index) { return self.expand(nodes, count, options, index); },
          ReleasesGil())
      .def("generate", &generate, ReleasesGil())
      .def("default_options", &Engine::default_options)
      .def("detokenize", [](Engine& self, const Tokens& tokens) { return self.detokenize(tokens); })
      .def("info", [](Engine& self) { return to_dict(self.info()); })
      .def("stats", [](Engine& self) { return to_dict(self.stats()); })
      .def("clear_cache", &Engine::clear_cache, ReleasesGil())
      .def("close", &Engine::close, ReleasesGil());
  module.def("check_config", [](const std::string& path) { check_config(path); });
  module.def("machine_info", [] { return to_dict(machine_info()); });
}

}  // namespace reasoning_core::python
