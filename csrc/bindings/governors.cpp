// This file binds the thinking options and the governors. The Python package checks the types of
// their fields, and passes the fields to these constructors by position.
#include <array>

#include "bindings/bindings.h"
#include "decode/loop_detector.h"

namespace reasoning_core::python {
namespace {

using Tokens = std::vector<Token>;
using Bound = std::optional<double>;

GovernorAction action_of(bool prunes) {
  return prunes ? GovernorAction::kPrune : GovernorAction::kLand;
}

}  // namespace

void bind_governors(py::module_& module) {
  py::class_<Thinking>(module, "Thinking")
      .def(py::init<std::optional<int>, int, std::optional<int>, std::optional<Tokens>,
                    std::optional<Tokens>, Tokens, Tokens, std::optional<Tokens>>());
  py::class_<PathStep>(module, "PathStep").def(py::init<int, int, std::string, int>());
  py::class_<LoopGovernor>(module, "LoopGovernor")
      .def(py::init([](int ngram, int window, double threshold, bool prunes) {
        return LoopGovernor{ngram, window, threshold, action_of(prunes)};
      }))
      .def(
          "scan",
          [](const LoopGovernor& self, const Tokens& tokens) { return find_loop(self, tokens); },
          ReleasesGil());
  py::class_<ConfidenceGovernor>(module, "ConfidenceGovernor")
      .def(py::init(
          [](int window, std::array<Bound, 5> bounds, const std::string& step, bool prunes) {
            return ConfidenceGovernor{window,    bounds[0], bounds[1], bounds[2],
                                      bounds[3], bounds[4], step,      action_of(prunes)};
          }));
  py::class_<AnswerProbe>(module, "AnswerProbe")
      .def(py::init([](const Tokens& cue, std::optional<int> every, int agree, int max_tokens,
                       bool prunes, double certainty) {
        return AnswerProbe{cue, every, agree, max_tokens, action_of(prunes), certainty};
      }));
  py::class_<ValueHead>(module, "ValueHead")
      .def(py::init([](const std::vector<float>& weights, double bias, int layer, double threshold,
                       const std::string& step, bool prunes) {
        return ValueHead{weights, bias, layer, threshold, step, action_of(prunes)};
      }));
  py::class_<LoadPolicy>(module, "LoadPolicy").def(py::init<int, std::optional<int>>());
}

}  // namespace reasoning_core::python
