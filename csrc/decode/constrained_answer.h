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
// At the start of its turn the model draws freely, so that it opens a thought just as it would
// without a constraint. The constraint takes over at the first token that does not lead there. If
// the model had begun the opener, that is the answer's start where the constraint allows it, and is
// else hidden.
//
// A mask can take long, so follow() only notes that one is needed, and make_mask() makes it without
// the engine's mutex. Nothing else may be called in between.
class ConstrainedAnswer {
 public:
  // For a run that starts as `first`, at the end of `path`. It needs no mutex.
  ConstrainedAnswer(const RunRules& rules, const Trace& first, std::span<const Trace* const> path);

  // Whether the trace's next token is to come from allowed().
  static bool is_due(const Trace& trace);
  const std::vector<std::uint32_t>& allowed(const Trace& trace) const;
  // False for a token of the thought, or one that leads to it.
  bool covers(const Trace& trace, Token token) const;
  // A token that was drawn freely may be one that the constraint rules out.
  bool allows(Token token) const;
  // Records in a trace that the constraint holds it from here on.
  Intervention takeover() const;
  // The trace has just taken a token that was drawn while is_due() held.
  void follow(const Trace& trace);
  bool needs_mask() const { return !mask_; }
  // Throws kArgument if the constraint does.
  void make_mask();

 private:
  static bool is_undecided(const Trace& trace);
  void follow_undecided(Token token);
  void restart();
  void move_on(std::span<const Token> tokens);

  const Vocabulary* vocabulary_;
  std::shared_ptr<const Constraint> blank_;  // Before any token.
  std::shared_ptr<const Constraint> shared_;
  std::shared_ptr<Constraint> own_;  // From its first token on.
  std::vector<Token> unseen_;        // The tokens that the constraint has yet to be given.
  std::shared_ptr<const std::vector<std::uint32_t>> mask_;
  // While it is undecided, the constraint follows along in case the answer has begun.
  int followed_ = 0;
  bool has_strayed_ = false;  // The model has begun an opener that no allowed answer begins with.
};

}  // namespace reasoning_core
