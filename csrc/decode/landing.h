#pragma once

#include <cstdint>
#include <span>

#include "decode/run_rules.h"
#include "decode/trace.h"

namespace reasoning_core {

// A Room is a limit on tokens, such as max_tokens or a quota, that a thought, its landing and its
// answer have to share.
struct Room {
  // This many tokens are left now.
  std::int64_t left = 0;
  // This many tokens were left before the first token was taken.
  std::int64_t whole = 0;
  // This many tokens are reserved for the answer.
  std::int64_t kept = 0;
};

// To "land" a run is to close its thought by feeding it tokens, so that an answer follows. A
// Landing works out which tokens a trace would be fed now, and whether they fit a Room. The
// Supervisor uses it to decide when and how to land.
//
// A full landing is the wrap-up sentence, a line break, the closing marker, and then the lead-in or
// else the white space that the model's chat template puts there. A bare landing is only the
// closing marker and the lead-in. The Thinking options define the wrap-up and the lead-in.
//
// If the model has an AnswerFrame, the frame's opening counts towards the landing's length, whether
// it is fed or the model writes it.
class Landing {
 public:
  Landing(const RunRules& rules, const Trace& trace);

  // Returns the number of tokens to set aside for the landing. That is the full length only if the
  // wrap-up and its white space take at most half of the tokens that the thought may have, so that
  // a small limit is not spent on the wrap-up alone.
  int length(const Room& room) const;
  // Returns whether the landing must start now in order to leave the answer its reserved tokens.
  bool is_due(const Room& room) const { return room.left <= length(room) + room.kept; }
  // Returns whether there would still be room for an answer after the full landing.
  bool fits_in_full(const Room& room) const;
  // Returns the intervention that feeds the full landing if `in_full` is true, and the bare one
  // otherwise.
  Intervention intervention(Cause cause, bool in_full) const;

 private:
  int bare_length() const;
  int full_length() const;
  bool is_planned_in_full(const Room& room) const;

  std::span<const Token> wrap_up_, before_closer_, closer_, after_closer_, answer_opener_, lead_in_;
  bool opens_answer_ = false;
};

}  // namespace reasoning_core
