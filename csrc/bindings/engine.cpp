#include <mutex>
#include <tuple>
#include <utility>

#include "base/warn.h"
#include "bindings/remote.h"
#include "bindings/values.h"
#include "bindings/weights.h"
#include "engine/core.h"
#include "engine/load.h"

namespace reasoning_core::python {
namespace {

using Tokens = std::vector<Token>;

// Keeps the warnings that come while a model loads, for Python to issue. Later ones go to stderr,
// since they come from the engine's threads, which must never wait for the GIL. Those threads start
// before the load has ended, so both methods take a mutex.
class Warnings {
 public:
  void add(const std::string& message) {
    const std::scoped_lock held(mutex_);
    if (loading_) {
      kept_.push_back(message);
    } else {
      warn_on_stderr(message);
    }
  }

  std::vector<std::string> finish_loading() {
    const std::scoped_lock held(mutex_);
    loading_ = false;
    return std::move(kept_);
  }

 private:
  std::mutex mutex_;
  bool loading_ = true;
  std::vector<std::string> kept_;
};

// Loads an engine, and passes the warnings that arise while it loads to the Python function `warn`.
// `progress` gets the share of the weights that has been loaded.
// `folder` and the paths in `options` are bytes in the file system's encoding.
std::unique_ptr<Engine> load(const std::string& folder, EngineOptions options,
                             const py::object& store, const py::function& warn,
                             const py::function& progress, bool gives_rewards) {
  if (!store.is_none()) options.remote_store = remote_store_of(store);
  WithoutGil released;
  options.while_loading = released.signal_checker();
  // Taking the GIL from a busy thread is slow, so only each new hundredth is reported.
  options.on_progress = [&, reported = 0](double share) mutable {
    const auto hundredths = static_cast<int>(100 * share);
    if (std::exchange(reported, hundredths) != hundredths)
      released.with_gil([&] { progress(share); });
  };
  const auto warnings = std::make_shared<Warnings>();
  options.on_warning = [warnings](const std::string& message) { warnings->add(message); };
  auto engine = std::make_unique<Engine>(
      load_engine(folder, options, gives_rewards ? Purpose::kRewarding : Purpose::kGenerating));
  for (const std::string& message : warnings->finish_loading())
    released.with_gil([&] { warn(message); });
  return engine;
}

py::tuple load_tree(Engine& engine, const std::string& path) {
  const LoadedTree tree = [&] {
    const WithoutGil released;
    return engine.load_tree(path);
  }();
  return py::make_tuple(tree.root, py::bytes(tree.note));
}

// `distinct` has each prompt's tokens and Prompt::history. Each entry of `runs` has a position in
// `distinct`, a Prompt::index and any options of its own. So a repeated prompt is converted from
// Python only once.
std::vector<Run> generate(
    Engine& engine, const std::vector<std::pair<Tokens, int>>& distinct,
    const std::vector<std::tuple<std::size_t, std::uint64_t, std::shared_ptr<RunOptions>>>& runs,
    const RunOptions& options, const std::string& cache_namespace) {
  std::vector<Prompt> prompts;
  prompts.reserve(runs.size());
  for (const auto& [place, index, own_options] : runs) {
    const auto& [tokens, history] = distinct.at(place);
    prompts.push_back({tokens, index, history, own_options});
  }
  return engine.generate(prompts, options, cache_namespace);
}

// Returns the thinking markers, and the line breaks that the chat template puts after the closer.
py::tuple thinking_markers(Engine& engine) {
  const Vocabulary& vocabulary = core_of(engine).model().vocabulary;
  return py::make_tuple(vocabulary.markers->open, vocabulary.markers->close,
                        vocabulary.decode(vocabulary.after_closer));
}

// Returns the id of each token that is left out of an answer's text, by the token's bytes.
py::dict special_tokens(Engine& engine) {
  const std::vector<Piece>& pieces = core_of(engine).model().vocabulary.pieces;
  py::dict ids;
  for (std::size_t id = 0; id < pieces.size(); ++id) {
    if (pieces[id].kind == TokenKind::kSpecial) ids[py::bytes(pieces[id].bytes)] = id;
  }
  return ids;
}

}  // namespace

void bind_engine(py::module_& module) {
  py::class_<Engine>(module, "Engine")
      .def(py::init(&load))
      .def(
          "open_tree",
          [](Engine& self, const Tokens& prompt, const std::string& cache_namespace, int priority,
             int history) { return self.open_tree(prompt, cache_namespace, priority, history); },
          ReleasesGil())
      .def(
          "prefill",
          [](Engine& self, const Tokens& prompt, const std::string& cache_namespace, int priority) {
            return self.prefill(prompt, cache_namespace, priority);
          },
          ReleasesGil())
      .def(
          "expand",
          [](Engine& self, const std::vector<Node>& nodes, int count, const RunOptions& options,
             std::uint64_t index) { return self.expand(nodes, count, options, index); },
          ReleasesGil())
      .def("generate", &generate, ReleasesGil())
      .def(
          "hidden_states",
          [](Engine& self, const Tokens& prompt, const std::vector<int>& positions,
             const std::string& cache_namespace) {
            return self.hidden_states(prompt, positions, cache_namespace);
          },
          ReleasesGil())
      .def("update_from_folder", &update_with_folder)
      .def("update_from_capsules", &update_with_capsules)
      .def("pause", &Engine::pause, ReleasesGil())
      .def("resume", &Engine::resume, ReleasesGil())
      .def("sleep", &Engine::sleep, ReleasesGil())
      .def("wake", &Engine::wake, ReleasesGil())
      .def("load_tree", &load_tree)
      .def("set_quota", &Engine::set_quota, ReleasesGil())
      .def("quota", &Engine::quota)
      .def("default_options", &Engine::default_options)
      .def(
          "detokenize", [](Engine& self, const Tokens& tokens) { return self.detokenize(tokens); },
          ReleasesGil())
      .def("token_bytes",
           [](Engine& self, Token token) { return py::bytes(self.token_bytes(token)); })
      .def("thinking_markers", &thinking_markers)
      .def("vocabulary_digest",
           [](Engine& self) {
             const Digest digest = core_of(self).model().vocabulary.digest();
             return py::bytes(reinterpret_cast<const char*>(digest.data()), digest.size());
           })
      .def("special_tokens", &special_tokens)
      .def("info", [](Engine& self) { return to_dict(self.info()); })
      .def("stats", [](Engine& self) { return to_dict(self.stats()); })
      .def("latencies", [](Engine& self) { return to_dict(self.latencies()); })
      .def("clear_cache", &Engine::clear_cache, ReleasesGil())
      .def("close", &Engine::close, ReleasesGil());
  module.def("is_in_store_call", &is_in_store_call);
  module.def("read_floats", &read_floats);
}

}  // namespace reasoning_core::python
