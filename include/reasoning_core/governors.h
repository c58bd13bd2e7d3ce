// What limits a branch's thinking. Given the options, each decision depends only on the path, so it
// falls on the same token whatever the batch, the drafts or the places where the path forks.
//
// To "land" is to feed a wrap-up and the closing marker through the model, so that an answer
// follows.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "reasoning_core/token.h"

namespace reasoning_core {

// Counts are of the thinking tokens that the path has produced in this turn, without markers.
struct Thinking {
  std::optional<int> budget{};
  int minimum = 0;  // Before it, a token that would end the thinking is replaced by `wait`.
  // Thinking lands in time to leave this many of max_tokens. Unset: none, except that a request
  // whose budget does not fit keeps a quarter of its tokens, up to 1,024.
  std::optional<int> answer_tokens{};
  // With neither, the markers are the parent's, and at a root the model's. If `open` is empty,
  // every turn starts in thinking. Each has at most 64 bytes, and neither holds the other.
  std::optional<std::vector<Token>> open{};
  std::optional<std::vector<Token>> close{};
  std::vector<Token> lead_in{};  // Fed after the marker of a turn's first landing.
  std::vector<Token> wait{};     // Empty: "Wait".
  // Fed before the marker of a turn's first landing, since a model that is cut off without warning
  // goes on thinking aloud. Unset: the engine's own sentence, unless `open` or `close` is given.
  // None is fed if this is empty, if the budget is 0, or if it would leave no room for an answer.
  std::optional<std::vector<Token>> wrap_up{};
};

enum class GovernorAction { kLand, kPrune };

// Fires when `threshold` of the last `window` positions end a sequence of `ngram` tokens that the
// thought has had before. Data, such as a grid, is meant to repeat, and has to do so for eight
// windows before it counts. Outside thinking, where nothing can land, the governor stops the run.
struct LoopGovernor {
  int ngram = 16;
  int window = 1024;
  double threshold = 0.5;
  GovernorAction action = GovernorAction::kLand;
};

// Fires at the end of a step, if every bound that is set holds for the means over the last `window`
// tokens. A trend is such a mean less that of the window before it.
struct ConfidenceGovernor {
  int window = 256;
  std::optional<double> entropy_below{};
  std::optional<double> entropy_trend_below{};
  std::optional<double> confidence_above{};
  std::optional<double> confidence_below{};
  std::optional<double> confidence_trend_below{};
  std::string step = "\n\n";  // The text that ends a step. Empty: every token does.
  GovernorAction action = GovernorAction::kLand;
};

// After `every` thinking tokens, it closes the thought in a fork, adds `cue` and decodes greedily
// to the end of the line or an unmatched "}". It fires when `agree` answers in a row are equal.
struct AnswerProbe {
  std::vector<Token> cue{};
  int every = 256;
  int agree = 3;
  int max_tokens = 20;
  GovernorAction action = GovernorAction::kLand;
};

// At the end of each step, the value is sigmoid(weights . hidden + bias), with Node::hidden(layer).
// It lands at a value of at least `threshold`, or prunes at one below it.
struct ValueHead {
  std::vector<float> weights{};
  double bias = 0;
  int layer = -1;
  double threshold = 0.9;
  std::string step = "\n\n";
  GovernorAction action = GovernorAction::kLand;
};

using Governor = std::variant<LoopGovernor, ConfidenceGovernor, AnswerProbe, ValueHead>;

// Multiplies thinking budgets by the share of all runs that are running. A run without a budget
// has the context's length for one. Output then depends on the load.
struct LoadPolicy {
  int floor = 0;              // No budget shrinks below it.
  std::optional<int> runs{};  // At most this many count as running.
};

}  // namespace reasoning_core
