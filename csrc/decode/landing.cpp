#include "decode/landing.h"

#include "base/numeric.h"

namespace reasoning_core {

Landing::Landing(const RunRules& rules, const Trace& trace)
    : closer_(trace.text.markers()->closer), answer_opener_(trace.text.markers()->answer_opener) {
  const Vocabulary& vocabulary = rules.vocabulary();
  const Thinking& thinking = rules.options().thinking;
  // A model normally opens its answer by itself, since it may choose to call a tool instead.
  opens_answer_ =
      !rules.options().constraint && (trace.thought.landed || !thinking.lead_in.empty());
  // If the model reopens its thinking after a landing, it gets no second wrap-up or lead-in.
  if (trace.thought.landed) return;
  lead_in_ = thinking.lead_in;
  if (thinking.budget == 0) return;
  // The default wrap-up and white space are used only with the model's own markers, since nothing
  // is known of what the model expects around markers that a caller chose.
  const bool own_markers = !rules.markers() && trace.text.markers() == vocabulary.markers;
  if (thinking.wrap_up) {
    wrap_up_ = *thinking.wrap_up;
  } else if (own_markers) {
    wrap_up_ = vocabulary.wrap_up;
  }
  if (wrap_up_.empty() || !own_markers) return;
  if (!vocabulary.pieces[wrap_up_.back()].bytes.ends_with('\n'))
    before_closer_ = vocabulary.line_break;
  // Under a constraint no white space follows the marker, because the constraint decides how the
  // answer starts.
  if (lead_in_.empty() && !rules.options().constraint) after_closer_ = vocabulary.after_closer;
}

int Landing::bare_length() const {
  return count_of(closer_) + count_of(answer_opener_) + count_of(lead_in_);
}

int Landing::full_length() const {
  return bare_length() + count_of(wrap_up_) + count_of(before_closer_) + count_of(after_closer_);
}

bool Landing::is_planned_in_full(const Room& room) const {
  return full_length() - bare_length() <= (room.whole - room.kept) / 2;
}

int Landing::length(const Room& room) const {
  return is_planned_in_full(room) ? full_length() : bare_length();
}

bool Landing::fits_in_full(const Room& room) const {
  return room.left >= full_length() + (is_planned_in_full(room) ? 1 : room.kept);
}

Intervention Landing::intervention(Cause cause, bool in_full) const {
  Intervention landing{Intervention::Kind::kLanding, cause};
  const auto feed = [&](std::span<const Token> part) {
    landing.tokens.insert(landing.tokens.end(), part.begin(), part.end());
  };
  if (in_full) {
    feed(wrap_up_);
    feed(before_closer_);
  }
  landing.wrap_up_tokens = count_of(landing.tokens);
  feed(closer_);
  if (in_full) feed(after_closer_);
  if (opens_answer_) feed(answer_opener_);
  feed(lead_in_);
  return landing;
}

}  // namespace reasoning_core
