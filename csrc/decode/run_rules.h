#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "decode/trace.h"
#include "model/vocabulary.h"
#include "reasoning_core/options.h"

namespace reasoning_core {

// Throws kArgument, naming `what`, unless the tokenizer has every one of them.
void check_tokens(std::span<const Token> tokens, const Vocabulary& vocabulary, const char* what);

// A run's options, checked, and what follows from them. The runs of one call share it.
class RunRules {
 public:
  RunRules(RunOptions options, const Vocabulary& vocabulary);

  const RunOptions& options() const { return options_; }
  bool has_penalties() const;
  // A bit for each token that may come after the run's first `tokens`. Empty if all may.
  std::span<const std::uint32_t> allowed(int tokens) const;
  bool may_stop(const Trace& trace) const;
  // Adds a sampled token to `trace`, and says whether that ends the run.
  std::optional<FinishReason> accept(Token token, float logprob, Trace& trace) const;

 private:
  RunOptions options_;
  const Vocabulary* vocabulary_;
  std::vector<std::uint32_t> allowed_early_;  // Before min_tokens.
};

}  // namespace reasoning_core
