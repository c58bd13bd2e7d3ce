#include "decode/text_decoder.h"

#include <algorithm>
#include <utility>

namespace reasoning_core {

TextDecoder TextDecoder::fork() const {
  const std::size_t dropped = text_.size() - std::min(text_.size(), kMaxStopBytes);
  const auto moved = [&](std::size_t offset) { return offset - std::min(offset, dropped); };
  TextDecoder child;
  child.text_ = text_.substr(dropped);
  child.labels_.assign(labels_.begin() + static_cast<std::ptrdiff_t>(dropped), labels_.end());
  child.own_ = child.scanned_ = child.text_.size();
  child.marker_floor_ = moved(marker_floor_);
  child.stop_floor_ = moved(stop_floor_);
  child.last_push_ = moved(last_push_);
  child.utf8_ = utf8_;
  child.markers_ = markers_;
  child.thinking_ = thinking_;
  return child;
}

void TextDecoder::use_markers(std::shared_ptr<const Markers> markers, bool thinking) {
  markers_ = std::move(markers);
  thinking_ = thinking;
}

void TextDecoder::watch_for(std::span<const std::string> stops, StopScope scope) {
  stops_ = stops;
  scope_ = scope;
}

TextDecoder::Pushed TextDecoder::push(std::string_view bytes, bool special, bool literal) {
  const bool was_thinking = thinking_;
  Pushed pushed;
  last_push_ = text_.size();
  std::string characters;
  // What is left of an incomplete character is text, whatever follows it.
  if (special) utf8_.flush(characters);
  const std::size_t leftover = characters.size();
  utf8_.push(bytes, characters);
  for (std::size_t i = 0; i < characters.size(); ++i) {
    text_ += characters[i];
    if (special && i >= leftover) {
      labels_.push_back(thinking_ ? Label::kHidden : Label::kSpecialInAnswer);
    } else {
      labels_.push_back(thinking_ ? Label::kReasoning : Label::kAnswer);
    }
    if (literal) {
      marker_floor_ = text_.size();
    } else if (match_marker(markers_->open)) {
      pushed.changed_phase = !std::exchange(thinking_, true) || pushed.changed_phase;
    } else if (match_marker(markers_->close) && std::exchange(thinking_, false)) {
      pushed.changed_phase = pushed.closed = true;
      pushed.marker_bytes =
          last_push_ - std::min(last_push_, text_.size() - markers_->close.size());
    }
  }
  pushed.is_thinking =
      (was_thinking && !pushed.changed_phase) ||
      std::ranges::count(std::span(labels_).subspan(last_push_), Label::kReasoning) > 0;
  for (std::size_t at = last_push_; at < text_.size() && !pushed.is_answer; ++at)
    pushed.is_answer =
        labels_[at] == Label::kAnswer && kWhiteSpace.find(text_[at]) == std::string_view::npos;
  return pushed;
}

bool TextDecoder::match_marker(std::string_view marker) {
  if (marker.empty() || text_.back() != marker.back() ||
      !std::string_view(text_).substr(marker_floor_).ends_with(marker)) {
    return false;
  }
  std::fill_n(labels_.rbegin(), marker.size(), Label::kMarker);
  marker_floor_ = text_.size();
  return true;
}

std::size_t TextDecoder::partial_marker_bytes() const {
  if (!markers_) return 0;
  const std::string_view open = markers_->open, close = markers_->close;
  std::size_t bytes =
      std::min(text_.size() - marker_floor_, std::max(open.size(), close.size()) - 1);
  for (; bytes > 0; --bytes) {
    const std::string_view tail = std::string_view(text_).substr(text_.size() - bytes);
    if (open.starts_with(tail) || close.starts_with(tail)) break;
  }
  return bytes;
}

std::size_t TextDecoder::before_partial_marker() const {
  return text_.size() - (finished_ ? 0 : partial_marker_bytes());
}

TextDecoder::Closing TextDecoder::would_close(std::string_view bytes) const {
  if (!thinking_ || bytes.find(markers_->close.back()) == std::string_view::npos)
    return Closing::kNo;
  const std::size_t start = after_partial_marker(bytes).find(markers_->close);
  if (start == std::string::npos) return Closing::kNo;
  return start <= partial_marker_bytes() ? Closing::kAtOnce : Closing::kAfterThinking;
}

bool TextDecoder::would_answer(std::string_view bytes) const {
  const std::string tail = after_partial_marker(bytes);
  const std::size_t end = tail.find(markers_->close) + markers_->close.size();
  return tail.find_first_not_of(kWhiteSpace, end) != std::string::npos;
}

std::string TextDecoder::after_partial_marker(std::string_view bytes) const {
  std::string tail = text_.substr(text_.size() - partial_marker_bytes());
  Utf8Stream(utf8_).push(bytes, tail);
  return tail;
}

bool TextDecoder::just_had(std::string_view text) const {
  if (text.empty()) return true;
  return text_.find(text, last_push_ - std::min(last_push_, text.size() - 1)) != std::string::npos;
}

// A stop in the answer cannot be told while its last bytes may still become a marker.
std::size_t TextDecoder::stop_horizon() const {
  return scope_ == StopScope::kAll ? text_.size() : before_partial_marker();
}

bool TextDecoder::stop_matches(std::string_view stop, std::size_t end) const {
  if (end < stop_floor_ + stop.size()) return false;
  const std::size_t start = end - stop.size();
  if (text_.compare(start, stop.size(), stop) != 0) return false;
  return scope_ == StopScope::kAll ||
         std::ranges::all_of(std::span(labels_).subspan(start, stop.size()), [](Label label) {
           return label == Label::kAnswer || label == Label::kSpecialInAnswer;
         });
}

// The stop that ends first wins, and of those the longest.
void TextDecoder::match_stops(bool may_stop) {
  const std::size_t horizon = stop_horizon();
  while (scanned_ < horizon && may_stop && !stopped()) {
    ++scanned_;
    for (const std::string& stop : stops_) {
      if (stop_matches(stop, scanned_)) cut_ = std::min(cut_, scanned_ - stop.size());
    }
    if (stopped()) stop_floor_ = scanned_;
  }
  scanned_ = std::max(scanned_, horizon);
}

std::size_t TextDecoder::before_partial_stop(std::size_t end) const {
  std::size_t held = 0;
  for (const std::string_view stop : stops_) {
    for (std::size_t length = stop.size() - 1; length > held; --length) {
      if (stop_matches(stop.substr(0, length), end)) held = length;
    }
  }
  return end - held;
}

void TextDecoder::hide_partial_marker() {
  std::fill_n(labels_.rbegin(), partial_marker_bytes(), Label::kHidden);
  marker_floor_ = text_.size();
}

void TextDecoder::cut() { cut_ = std::min(cut_, text_.size()); }

void TextDecoder::end_turn() { thinking_ = false; }

void TextDecoder::start_turn() { thinking_ = thinking_ || markers_->open.empty(); }

void TextDecoder::forget_for_stops() { stop_floor_ = scanned_ = text_.size(); }

void TextDecoder::finish(bool may_stop, bool may_have_children) {
  if (!may_have_children) push("", true);
  finished_ = true;
  match_stops(may_stop);
  stops_ = {};
}

std::size_t TextDecoder::read(std::size_t position, Delta& into) const {
  const std::size_t settled =
      std::min({cut_, before_partial_marker(), before_partial_stop(stop_horizon())});
  copy(own_ + position, settled, into);
  return std::max(own_ + position, settled) - own_;
}

void TextDecoder::read_past_stop(Delta& into) const { copy(own_, text_.size(), into); }

void TextDecoder::copy(std::size_t from, std::size_t to, Delta& into) const {
  for (std::size_t at = from; at < to; ++at) {
    const Label label = labels_[at];
    if (label == Label::kAnswer) into.text += text_[at];
    if (label == Label::kReasoning) into.reasoning += text_[at];
    if (label != Label::kSpecialInAnswer && label != Label::kHidden)
      into.text_with_reasoning += text_[at];
  }
}

}  // namespace reasoning_core
