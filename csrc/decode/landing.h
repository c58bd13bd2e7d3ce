#pragma once

#include <cstdint>
#include <span>

#include "decode/run_rules.h"
#include "decode/trace.h"

namespace reasoning_core {

// A limit on tokens that a thought, its landing and its answer have to share.
struct Room {
  std::int64_t left = 0;
  std::int64_t whole = 0;  // What was left before the first token.
  std::int64_t kept = 0;   // The part that is kept for the answer.
};

// What a landing would feed to a trace now. In full, that is the wrap-up, a line break, the closer,
// and the lead-in or else the model's own white space. A bare landing is the closer and the
// lead-in.
class Landing {
 public:
  Landing(const RunRules& rules, const Trace& trace);

  // The tokens to set aside for it. A wrap-up is planned for only if it takes at most half of what
  // the thought may have, so that a small limit is not spent on the wrap-up alone.
  int length(const Room& room) const;
  bool is_due(const Room& room) const { return room.left <= length(room) + room.kept; }
  // Whether an answer can still follow the full landing.
  bool fits_in_full(const Room& room) const;
  Intervention intervention(Cause cause, bool in_full) const;

 private:
  int bare_length() const;
  int full_length() const;
  bool is_planned_in_full(const Room& room) const;

  std::span<const Token> wrap_up_, before_closer_, closer_, after_closer_, lead_in_;
};

}  // namespace reasoning_core
