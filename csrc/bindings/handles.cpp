#include <chrono>
#include <utility>

#include "bindings/values.h"

namespace reasoning_core::python {
namespace {

using py::literals::operator""_a;
using Tokens = std::vector<Token>;

void bind_node(py::class_<Node>& node) {
  node.def("output", [](const Node& self) { return to_dict(self.output()); })
      .def("id", &Node::id)
      .def("parent", &Node::parent)
      .def("children", &Node::children)
      .def("path_tokens", &Node::path_tokens)
      .def("path_text", &Node::path_text)
      .def("path_answer", &Node::path_answer)
      .def("path_reasoning", &Node::path_reasoning)
      .def("path_markup",
           [](const Node& self, bool keeps_stop) { return to_tuple(self.path_markup(keeps_stop)); })
      .def("runs", &Node::runs)
      .def("pruned", &Node::pruned)
      .def("starts_turn", &Node::starts_turn)
      .def(
          "append",
          [](const Node& self, const Tokens& tokens, int history) {
            return self.append(tokens, history);
          },
          ReleasesGil())
      .def("at", &Node::at, ReleasesGil())
      .def(
          "score", [](const Node& self, const Tokens& tokens) { return self.score(tokens); },
          ReleasesGil())
      .def("next_logprobs", &Node::next_logprobs)
      .def("hidden", &Node::hidden)
      .def("routed_experts", &Node::routed_experts)
      .def("set_tree_quota", &Node::set_tree_quota, ReleasesGil())
      .def("tree_quota", &Node::tree_quota)
      .def("prune", &Node::prune, ReleasesGil())
      .def("pin", &Node::pin, ReleasesGil())
      .def("prefetch", &Node::prefetch, ReleasesGil())
      .def("offload", &Node::offload, ReleasesGil())
      .def("tree_nodes", &Node::tree_nodes)
      .def(
          "save_tree",
          [](const Node& self, const std::string& path, const std::string& note) {
            self.save_tree(path, note);
          },
          ReleasesGil())
      .def("close_tree", &Node::close_tree, ReleasesGil());
}

void bind_run(py::class_<Run>& run) {
  run.def(
         "wait",
         [](const Run& self, int milliseconds, std::optional<std::size_t> tokens) {
           return self.wait(std::chrono::milliseconds(milliseconds),
                            tokens.value_or(Run::kUntilEnd));
         },
         "milliseconds"_a, "tokens"_a = py::none(), ReleasesGil())
      .def("notify",
           [](const Run& self, std::shared_ptr<Notifier> notifier, std::uint64_t key,
              std::optional<std::size_t> tokens) {
             self.notify(std::move(notifier), key, tokens.value_or(Run::kUntilEnd));
           })
      .def("read",
           [](const Run& self, ReadPosition& position) {
             Delta delta = self.read(position);
             return py::make_tuple(delta.text, delta.reasoning, delta.tokens, delta.logprobs,
                                   Ranks{std::move(delta.top_logprobs)}, delta.text_with_reasoning,
                                   to_tuple(delta.markup), delta.last);
           })
      .def("output", [](const Run& self) { return to_dict(self.output()); })
      .def("id", &Run::id)
      .def("tokens", &Run::tokens)
      .def("snapshot", &Run::snapshot, ReleasesGil())
      .def("land", &Run::land)
      .def("cancel", &Run::cancel)
      .def("node", &Run::node)
      .def("published_tokens", &Run::published_tokens)
      .def("value_bytes", [](const Run& self) { return to_bytearray(self.values()); });
}

}  // namespace

void bind_handles(py::module_& module) {
  py::class_<Notifier, std::shared_ptr<Notifier>>(module, "Notifier")
      .def(py::init<>())
      .def("fileno", &Notifier::fd)
      .def("take", [](Notifier& self) { return self.take(); });
  py::class_<ReadPosition>(module, "ReadPosition")
      .def(py::init<>())
      .def_readonly("tokens", &ReadPosition::tokens);
  py::class_<Node> node(module, "Node");
  py::class_<Run> run(module, "Run");
  bind_node(node);
  bind_run(run);
}

}  // namespace reasoning_core::python
