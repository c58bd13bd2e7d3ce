// These options limit how long a model thinks. A "thought" is the text between the opening and the
// closing thinking marker, such as <think> and </think>. A "governor" is a rule that ends a thought
// or prunes its run. To "land" is to close a thought for the model, by feeding it a wrap-up
// sentence and the closing marker, so that an answer follows.
//
// Given the options, each decision depends only on the path, which is the tokens from the root of
// the tree. So it falls on the same token whatever the batch, the speculative drafts or the places
// where the path forks.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "reasoning_core/token.h"

namespace reasoning_core {

// Thinking sets a run's thinking budget and markers. `budget` and `minimum` count the thinking
// tokens that the path has produced in this turn, without the markers.
struct Thinking {
  // The thought is landed once it has this many tokens. If this is unset, there is no budget.
  std::optional<int> budget{};
  // Until the thought has this many tokens, a token that would end it is replaced by `wait`.
  int minimum = 0;
  // The thought is landed in time to leave this many of max_tokens for the answer. If this is
  // unset, no tokens are reserved, except that a request whose budget does not fit reserves a
  // quarter of its tokens, up to 1,024.
  std::optional<int> answer_tokens{};
  // `open` and `close` are the thinking markers. If neither is set, the run uses its parent's
  // markers, which at a root are the model's. If `open` is empty, every turn starts in thinking.
  // The text of each marker has at most 64 bytes, and neither may contain the other.
  std::optional<std::vector<Token>> open{};
  std::optional<std::vector<Token>> close{};
  // These tokens are fed after the closing marker of a turn's first landing.
  std::vector<Token> lead_in{};
  // These tokens replace a token that would end the thought before `minimum`. If the list is empty,
  // "Wait" is used.
  std::vector<Token> wait{};
  // These tokens are fed before the closing marker of a turn's first landing, because a model that
  // is cut off without warning goes on thinking aloud in its answer. If this is unset, the engine
  // feeds its own sentence, unless `open` or `close` is set. No wrap-up is fed if the list is
  // empty, if the budget is 0, or if the wrap-up would leave no room for an answer.
  std::optional<std::vector<Token>> wrap_up{};
};

// A governor that fires either lands the thought, or ends the run as pruned and frees its pages.
enum class GovernorAction { kLand, kPrune };

// A LoopGovernor detects repetition. It fires when, at a fraction `threshold` of the last `window`
// positions, the n-gram of `ngram` tokens that ends there has occurred earlier in the thought.
// Data, such as a grid, is meant to repeat, so it counts only after it has repeated for eight
// windows. Outside thinking there is nothing to land, so there the governor stops the run instead.
struct LoopGovernor {
  int ngram = 16;
  int window = 1024;
  double threshold = 0.5;
  GovernorAction action = GovernorAction::kLand;
};

// A ConfidenceGovernor fires at the end of a reasoning step, if every bound that is set holds for
// the mean over the last `window` tokens. Output::entropies and Output::confidences define the two
// signals. A trend is the mean over the last window minus the mean over the window before it.
struct ConfidenceGovernor {
  int window = 256;
  std::optional<double> entropy_below{};
  std::optional<double> entropy_trend_below{};
  std::optional<double> confidence_above{};
  std::optional<double> confidence_below{};
  std::optional<double> confidence_trend_below{};
  // This text ends a reasoning step. If it is empty, every token ends one.
  std::string step = "\n\n";
  GovernorAction action = GovernorAction::kLand;
};

// An AnswerProbe asks the model for its answer so far, each time it has thought for another `every`
// tokens. A probe forks the path, closes the thought, feeds `cue`, and greedily decodes at most
// `max_tokens` tokens, up to the end of the line or an unmatched "}". The governor fires when
// `agree` probes in a row return the same answer, each with a probability of at least `certainty`.
struct AnswerProbe {
  std::vector<Token> cue{};
  // If this is unset, probes are 64 tokens apart at first, and further apart as the thought grows:
  // by an eighth of its length, rounded down to a multiple of 64.
  std::optional<int> every{};
  int agree = 2;
  int max_tokens = 20;
  GovernorAction action = GovernorAction::kLand;
  double certainty = 0.95;
};

// A ValueHead is a linear classifier over the model's hidden state. At the end of each reasoning
// step it computes the value sigmoid(dot(weights, hidden) + bias), where `hidden` is what
// Node::hidden(layer) would return. With kLand it fires at a value of at least `threshold`, and
// with kPrune at a value below `threshold`.
struct ValueHead {
  std::vector<float> weights{};
  double bias = 0;
  int layer = -1;
  double threshold = 0.95;
  // This text ends a reasoning step. If it is empty, every token ends one.
  std::string step = "\n\n";
  GovernorAction action = GovernorAction::kLand;
};

using Governor = std::variant<LoopGovernor, ConfidenceGovernor, AnswerProbe, ValueHead>;

// A LoadPolicy shortens thinking while the engine is overloaded. It multiplies each thinking budget
// by the fraction of all runs that are running, as opposed to waiting or suspended. A run without a
// budget is treated as having the context length as its budget. With a policy, the output depends
// on the load.
struct LoadPolicy {
  // The policy shrinks no budget below this many tokens.
  int floor = 0;
  // If this is set, at most this many runs count as running.
  std::optional<int> runs{};
};

}  // namespace reasoning_core
