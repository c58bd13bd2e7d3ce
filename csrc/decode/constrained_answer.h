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

// A ConstrainedAnswer tracks one run's state in its Constraint, such as a grammar, and provides the
// mask of the tokens that the run may sample next. The engine keeps one for each run that has a
// constraint. Copies share the Constraint object and the mask until they take a token.
//
// At the start of its turn the model samples without the mask, so that it opens a thought just as
// it would without a constraint. The run is "undecided" while its tokens may still become the
// opening thinking marker. The constraint "takes over" at the first token that does not lead to
// that marker. If the model had already written part of the marker, that text becomes the start of
// the answer where the constraint allows it, and is hidden otherwise.
//
// Computing a mask can be slow, so follow() only notes that one is needed, and make_mask() computes
// it without the engine's mutex. While needs_mask() is true, no method but make_mask() may be
// called.
class ConstrainedAnswer {
 public:
  // Builds the state and the first mask for a run. `first` is the run's initial trace, and `path`
  // lists the traces from the root to its parent. The caller need not hold the engine's mutex.
  ConstrainedAnswer(const RunRules& rules, const Trace& first, std::span<const Trace* const> path);

  // Returns whether the trace's next token must be sampled under allowed(). That is so unless the
  // trace is in thinking or has tokens waiting to be fed.
  static bool is_due(const Trace& trace);
  // Returns the mask for the trace's next token. While the run is undecided, it allows the whole
  // vocabulary.
  const std::vector<std::uint32_t>& allowed(const Trace& trace) const;
  // Returns whether the constraint applies to `token` as the trace's next token. It does not apply
  // to a token of the thought, or to one that leads to the opening marker.
  bool covers(const Trace& trace, Token token) const;
  // Returns whether `token` must be drawn again, after takeover(). That is so if it was sampled
  // while the run was undecided and the constraint does not allow it, or if a header is missing.
  bool rules_out(const Trace& trace, Token token) const;
  // Returns the intervention that feeds the answer's header if that is missing, and otherwise the
  // one that records that the constraint applies from here on.
  Intervention takeover(const Trace& trace) const;
  // Advances past the trace's last token, which must have been sampled while is_due() was true.
  void follow(const Trace& trace);
  bool needs_mask() const { return !mask_; }
  // Passes the queued tokens to the constraint, and computes the next mask. Throws kArgument if the
  // constraint throws, or allows no token.
  void make_mask();

 private:
  static bool is_undecided(const Trace& trace);
  bool allows(Token token) const;
  bool needs_header(const Trace& trace) const;
  void follow_undecided(Token token);
  // Returns the constraint to its state before any token.
  void restart();
  // Queues `tokens` for the next make_mask(), and discards the current mask.
  void queue_tokens(std::span<const Token> tokens);

  const Vocabulary* vocabulary_;
  // This is true if the model writes headers, and the constraint is only for what follows one.
  bool feeds_header_;
  // This is the constraint in its state before any token.
  std::shared_ptr<const Constraint> initial_;
  // This is the state that copies share. It is never changed, and make_mask() clones it into own_.
  std::shared_ptr<const Constraint> shared_;
  // This is the run's own clone, which is null until the run needs a new mask.
  std::shared_ptr<Constraint> own_;
  // The next make_mask() passes these tokens to the constraint.
  std::vector<Token> queued_tokens_;
  std::shared_ptr<const std::vector<std::uint32_t>> mask_;
  // While the run is undecided, its tokens are also passed to the constraint, in case they turn out
  // to begin the answer. This counts those tokens.
  int followed_ = 0;
  // This is true if the model has begun an opening marker that no allowed answer begins with.
  bool began_disallowed_opener_ = false;
};

}  // namespace reasoning_core
