#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "backend/step.h"
#include "decode/trace.h"
#include "model/spec.h"
#include "model/vocabulary.h"
#include "reasoning_core/options.h"

namespace reasoning_core {

// A token's confidence is minus the mean of this many of the largest log-probabilities.
constexpr int kConfidenceTokens = 20;

// The rules are a run's options, once they have been checked, and what follows from them. They
// never change, so all the runs of one call share them.
class RunRules {
 public:
  RunRules(RunOptions options, const Vocabulary& vocabulary, const ModelSpec& spec = {});

  // These options have their defaults filled in, and their layers counted from the first.
  const RunOptions& options() const { return options_; }
  const Vocabulary& vocabulary() const { return *vocabulary_; }
  // Returns null if the run keeps its parent's thinking markers.
  const std::shared_ptr<const Markers>& markers() const { return markers_; }
  // Returns the first governor of this kind, or null.
  template <class Kind>
  const Kind* find() const {
    for (const Governor& governor : options_.governors) {
      if (const Kind* found = std::get_if<Kind>(&governor)) return found;
    }
    return nullptr;
  }
  // Returns only the options that decide where the text stops. A node keeps these, since the rest
  // may be large.
  const std::shared_ptr<const RunOptions>& stop_options() const { return stop_options_; }
  bool has_penalties() const;
  // Says whether the logit bias bans every token that the mask `allowed` lets through.
  bool bans_all(std::span<const std::uint32_t> allowed) const;
  // Returns a mask with a bit for each token that may come after the run's first `tokens`. The mask
  // is empty if every token may.
  std::span<const std::uint32_t> allowed(int tokens) const;
  // Returns the mask for a trace that must answer now. It leaves out the tokens that would end the
  // turn or begin another. If the trace has reopened its thinking in place of answering, the mask
  // also keeps it from doing that again.
  std::vector<std::uint32_t> allowed_in_answer(const Trace& trace) const;
  bool may_stop(const Trace& trace) const;
  // Returns the stop strings, followed by the text that ends a step of a search.
  TextDecoder::Stops stops() const { return stops_; }
  // Returns those of the stops that may end the trace at its present length.
  TextDecoder::Stops active_stops(const Trace& trace) const;
  // Keeps what the options ask for of the next token's distribution.
  // This settles the token's log-probability too, so it comes before accept().
  void record(SampleResult& sampled, Trace& trace) const;
  // Adds a sampled token to `trace`, and says whether that ends the run.
  std::optional<FinishReason> accept(Token token, float logprob, Trace& trace) const;

 private:
  RunOptions options_;
  std::shared_ptr<const RunOptions> stop_options_;
  const Vocabulary* vocabulary_;
  std::shared_ptr<const Markers> markers_;
  std::vector<std::string> stops_;
  // This mask applies before the run has min_tokens.
  std::vector<std::uint32_t> allowed_early_;
};

}  // namespace reasoning_core
