#include "decode/text_decoder.h"

#include <algorithm>

namespace reasoning_core {
namespace {

constexpr std::string_view kOpen = "<think>";
constexpr std::string_view kClose = "</think>";

}  // namespace

TextDecoder TextDecoder::fork() const {
  const std::size_t dropped = text_.size() - std::min(text_.size(), kMaxStopBytes);
  const auto moved = [&](std::size_t offset) { return offset - std::min(offset, dropped); };
  TextDecoder child;
  child.text_ = text_.substr(dropped);
  child.labels_.assign(labels_.begin() + static_cast<std::ptrdiff_t>(dropped), labels_.end());
  child.own_ = child.scanned_ = child.text_.size();
  child.marker_floor_ = moved(marker_floor_);
  child.stop_floor_ = moved(stop_floor_);
  child.utf8_ = utf8_;
  child.thinking_ = thinking_;
  return child;
}

void TextDecoder::watch_for(std::span<const std::string> stops, StopScope scope) {
  stops_ = stops;
  scope_ = scope;
}

void TextDecoder::push(std::string_view bytes, bool special) {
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
    if (match_marker(kOpen)) {
      thinking_ = true;
    } else if (match_marker(kClose)) {
      closed_thinking_ = closed_thinking_ || thinking_;
      thinking_ = false;
    }
  }
}

bool TextDecoder::match_marker(std::string_view marker) {
  if (text_.back() != marker.back() ||
      !std::string_view(text_).substr(marker_floor_).ends_with(marker)) {
    return false;
  }
  std::fill_n(labels_.rbegin(), marker.size(), Label::kHidden);
  marker_floor_ = text_.size();
  return true;
}

std::size_t TextDecoder::before_partial_marker() const {
  if (finished_) return text_.size();
  const std::size_t reach = std::min(text_.size() - marker_floor_, kClose.size() - 1);
  for (std::size_t start = text_.size() - reach; start < text_.size(); ++start) {
    const std::string_view tail = std::string_view(text_).substr(start);
    if (kOpen.starts_with(tail) || kClose.starts_with(tail)) return start;
  }
  return text_.size();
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

void TextDecoder::cut() { cut_ = std::min(cut_, text_.size()); }

void TextDecoder::start_turn() { thinking_ = false; }

void TextDecoder::forget_for_stops() { stop_floor_ = scanned_ = text_.size(); }

void TextDecoder::finish(bool may_stop, bool may_have_children) {
  if (!may_have_children) push("", true);
  finished_ = true;
  match_stops(may_stop);
  stops_ = {};
}

std::size_t TextDecoder::read(std::size_t position, std::string& answer,
                              std::string& reasoning) const {
  const std::size_t settled =
      std::min({cut_, before_partial_marker(), before_partial_stop(stop_horizon())});
  std::size_t at = own_ + position;
  for (; at < settled; ++at) {
    if (labels_[at] == Label::kAnswer) answer += text_[at];
    if (labels_[at] == Label::kReasoning) reasoning += text_[at];
  }
  return at - own_;
}

}  // namespace reasoning_core
