#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "decode/trace.h"
#include "model/spec.h"
#include "model/vocabulary.h"
#include "reasoning_core/options.h"

namespace reasoning_core {

// A token's confidence is minus the mean of this many of the largest log-probabilities.
constexpr int kConfidenceTokens = 20;

// A run's options, checked, and what follows from them. The runs of one call share it.
class RunRules {
 public:
  RunRules(RunOptions options, const Vocabulary& vocabulary, const ModelSpec& spec = {});

  // With the defaults filled in, and layers counted from the first.
  const RunOptions& options() const { return options_; }
  const Vocabulary& vocabulary() const { return *vocabulary_; }
  // Null if the run keeps its parent's.
  const std::shared_ptr<const Markers>& markers() const { return markers_; }
  // The first governor of this kind, or null.
  template <class Kind>
  const Kind* find() const {
    for (const Governor& governor : options_.governors) {
      if (const Kind* found = std::get_if<Kind>(&governor)) return found;
    }
    return nullptr;
  }
  // Only the options that decide where its text stops. A node keeps these, and not the large rest.
  const std::shared_ptr<const RunOptions>& stop_options() const { return stop_options_; }
  bool has_penalties() const;
  // Whether the logit bias bans every token that `allowed`, a mask as below, lets through.
  bool bans_all(std::span<const std::uint32_t> allowed) const;
  // A bit for each token that may come after the run's first `tokens`. Empty if all may.
  std::span<const std::uint32_t> allowed(int tokens) const;
  // The same while the trace must answer: without those that would end the turn or begin another.
  // Once it has reopened its thinking in place of answering, it cannot do that again either.
  std::vector<std::uint32_t> allowed_in_answer(const Trace& trace) const;
  bool may_stop(const Trace& trace) const;
  // The stop strings, and then the end of a step.
  TextDecoder::Stops stops() const { return stops_; }
  // Those of them that may end the trace at its present length.
  TextDecoder::Stops active_stops(const Trace& trace) const;
  // Keeps what the options ask for of the next token's distribution. `ranked` has the best first.
  void record(float entropy, std::vector<TokenLogprob> ranked, Trace& trace) const;
  // Adds a sampled token to `trace`, and says whether that ends the run.
  std::optional<FinishReason> accept(Token token, float logprob, Trace& trace) const;

 private:
  RunOptions options_;
  std::shared_ptr<const RunOptions> stop_options_;
  const Vocabulary* vocabulary_;
  std::shared_ptr<const Markers> markers_;
  std::vector<std::string> stops_;
  std::vector<std::uint32_t> allowed_early_;  // Before min_tokens.
};

}  // namespace reasoning_core
