#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "decode/run_rules.h"
#include "decode/trace.h"
#include "reasoning_core/constraint.h"

namespace reasoning_core {

// Where a run stands in its constraint. Copies share their work until they take a token.
//
// The next mask is always ready, so that describing a step cannot fail.
class ConstrainedAnswer {
 public:
  // For a run that starts as `first`, at the end of `path`. It needs no mutex.
  ConstrainedAnswer(const RunRules& rules, const Trace& first, std::span<const Trace* const> path);

  // Whether the trace's next token is to come from allowed().
  static bool is_due(const Trace& trace);
  std::vector<std::uint32_t> allowed(const Trace& trace) const;
  // False for a token that opens thinking, which the constraint never sees.
  bool covers(const Trace& trace, Token token) const;
  // Throws kArgument if the constraint does.
  void accept(Token token);

 private:
  static bool may_open_thinking(const Trace& trace);
  void move_on(std::span<const Token> tokens);

  const Vocabulary* vocabulary_;
  std::optional<Token> opener_;  // If the opening marker is one token.
  std::shared_ptr<const Constraint> shared_;
  std::shared_ptr<Constraint> own_;  // From its first token on.
  std::shared_ptr<const std::vector<std::uint32_t>> mask_;
};

}  // namespace reasoning_core
