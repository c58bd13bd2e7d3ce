#include "decode/text_decoder.h"

#include <algorithm>
#include <utility>

namespace reasoning_core {
namespace {

// A header that grows longer than this has lost its end, and what follows is shown as the answer.
constexpr std::size_t kMaxHeaderBytes = 256;

}  // namespace

// A child may have found that its parent's last bytes were part of a marker, so the child's labels
// for those bytes replace the parent's.
Delta TextDecoder::read_path(std::span<const TextDecoder* const> path, bool keeps_stop) {
  TextDecoder whole;
  std::size_t trimmed = 0;
  for (const TextDecoder* node : path) {
    const std::size_t shared = std::min(node->own_begin_, whole.text_.size());
    whole.text_ += node->raw_text();
    whole.labels_.resize(whole.labels_.size() - shared);
    const auto labels = std::span(node->labels_).subspan(node->own_begin_ - shared);
    whole.labels_.insert(whole.labels_.end(), labels.begin(), labels.end());
    if (!keeps_stop) trimmed = node->text_.size() - std::min(node->cut_, node->text_.size());
  }
  Delta text;
  whole.copy(0, whole.text_.size() - std::min(trimmed, whole.text_.size()), text);
  return text;
}

TextDecoder TextDecoder::fork() const {
  const std::size_t dropped = text_.size() - std::min(text_.size(), kMaxStopBytes);
  const auto moved = [&](std::size_t offset) { return offset - std::min(offset, dropped); };
  TextDecoder child;
  child.text_ = text_.substr(dropped);
  child.labels_.assign(labels_.begin() + static_cast<std::ptrdiff_t>(dropped), labels_.end());
  child.own_begin_ = child.scanned_ = child.text_.size();
  child.marker_floor_ = moved(marker_floor_);
  child.stop_floor_ = moved(stop_floor_);
  child.last_push_ = moved(last_push_);
  if (first_word_ != kNowhere) child.first_word_ = moved(first_word_);
  child.after_closer_ = after_closer_;
  child.closed_itself_ = closed_itself_;
  child.utf8_ = utf8_;
  child.markers_ = markers_;
  child.thinking_ = thinking_;
  child.framing_ = framing_;
  child.header_bytes_ = header_bytes_;
  return child;
}

void TextDecoder::use_markers(std::shared_ptr<const Markers> markers, bool thinking) {
  markers_ = std::move(markers);
  if (std::exchange(thinking_, thinking) != thinking) mark_start();
}

void TextDecoder::watch_for(Stops stops, StopScope scope) {
  stops_ = stops;
  scope_ = scope;
}

void TextDecoder::keep(bool stop, bool special_tokens) {
  keeps_stop_ = stop;
  keeps_special_tokens_ = special_tokens;
}

TextDecoder::Pushed TextDecoder::push(std::string_view bytes, bool special, Source source) {
  const bool was_thinking = thinking_;
  Pushed pushed;
  last_push_ = text_.size();
  std::string characters;
  // An incomplete character before a special token becomes U+FFFD, which is labelled as ordinary
  // text.
  if (special) utf8_.flush(characters);
  const std::size_t leftover = characters.size();
  utf8_.push(bytes, characters);
  begin_header(bytes);
  for (std::size_t i = 0; i < characters.size(); ++i) {
    add_byte(characters[i], special && i >= leftover, source);
    match_markers(source, pushed);
  }
  end_header(bytes);
  pushed.is_thinking =
      (was_thinking && !pushed.changed_phase) ||
      std::ranges::count(std::span(labels_).subspan(last_push_), Label::kReasoning) > 0;
  const std::size_t before_frame = text_.size() - partial_frame_bytes();
  for (std::size_t at = last_push_; at < before_frame && !pushed.is_answer; ++at)
    pushed.is_answer =
        labels_[at] == Label::kAnswer && kWhiteSpace.find(text_[at]) == std::string_view::npos;
  return pushed;
}

void TextDecoder::begin_header(std::string_view token) {
  const std::optional<Headers>& headers = markers_->frame.headers;
  if (!headers || thinking_) return;
  if (token == headers->start || (token == headers->channel && framing_ != Framing::kInHeader)) {
    framing_ = Framing::kInHeader;
    header_bytes_ = 0;
    mark_start();
  }
}

void TextDecoder::end_header(std::string_view token) {
  const std::optional<Headers>& headers = markers_->frame.headers;
  if (!headers) return;
  if (thinking_ || token == headers->end) {
    framing_ = Framing::kOutside;
  } else if (framing_ == Framing::kInHeader) {
    header_bytes_ += token.size();
    if (token == headers->body || header_bytes_ > kMaxHeaderBytes) {
      framing_ = Framing::kInside;
      first_word_ = std::min(first_word_, last_push_);
    } else if (text_.ends_with(headers->start + headers->role)) {
      // A thought may open right after the role. If a recipient such as " to=functions.f" comes
      // first, the message is a call, and it opens no thought.
      mark_start();
    }
  }
}

// The tag that closes an answer counts only at the end of the turn, since an answer may be XML.
void TextDecoder::end_sequence() {
  if (thinking_) return;
  const auto token = labels_.begin() + static_cast<std::ptrdiff_t>(last_push_);
  std::replace(token, labels_.end(), Label::kSpecialInAnswer, Label::kEndOfSequence);
  const std::string& close = markers_->frame.close;
  const auto before = std::string_view(text_).substr(0, last_push_);
  if (framing_ == Framing::kInside && before.ends_with(close))
    std::fill_n(std::make_reverse_iterator(token), close.size(), Label::kMarker);
  framing_ = Framing::kOutside;
}

void TextDecoder::add_byte(char byte, bool special, Source source) {
  const bool is_word = !special && kWhiteSpace.find(byte) == std::string_view::npos;
  // Text that a governor feeds does not end a start, because the model did not write it.
  if (is_word && source != Source::kFed) first_word_ = std::min(first_word_, text_.size());
  after_closer_ = after_closer_ && !is_word;
  text_ += byte;
  if (framing_ == Framing::kInHeader && !thinking_) {
    labels_.push_back(Label::kHeader);
  } else if (special) {
    labels_.push_back(thinking_ ? Label::kSpecialInThought : Label::kSpecialInAnswer);
  } else if (thinking_) {
    labels_.push_back(Label::kReasoning);
  } else {
    labels_.push_back(after_closer_ ? Label::kSpaceAfterCloser : Label::kAnswer);
  }
}

void TextDecoder::match_markers(Source source, Pushed& pushed) {
  const Markers& markers = *markers_;
  const bool opens_anywhere = source == Source::kGiven && !thinking_;
  if (source == Source::kLiteral) {
    marker_floor_ = text_.size();
  } else if ((opens_anywhere || !closed_itself_) &&
             ends_with_marker(markers.open, markers.open_is_token,
                              opens_anywhere ? kNowhere : first_word_)) {
    hide_marker(markers.open);
    mark_start();
    pushed.changed_phase = !std::exchange(thinking_, true) || pushed.changed_phase;
  } else if (ends_with_marker(markers.close, markers.close_is_token, latest_closer_start())) {
    const std::size_t start = text_.size() - markers.close.size();
    hide_marker(markers.close);
    after_closer_ = true;
    first_word_ = kNowhere;
    // A model that has closed its own thought opens no other.
    if (thinking_) closed_itself_ = source == Source::kSampled;
    if (!std::exchange(thinking_, false)) return;
    pushed.changed_phase = pushed.closed = true;
    pushed.marker_bytes = last_push_ - std::min(last_push_, start);
    if (!markers.frame.headers) framing_ = Framing::kAwaited;
  } else if (framing_ == Framing::kAwaited && !thinking_ &&
             ends_with_marker(markers.frame.open, false, first_word_)) {
    hide_marker(markers.frame.open);
    framing_ = Framing::kInside;
  }
}

void TextDecoder::mark_start() {
  first_word_ = kNowhere;
  closed_itself_ = false;
}

std::size_t TextDecoder::latest_closer_start() const { return thinking_ ? kNowhere : first_word_; }

bool TextDecoder::ends_with_marker(std::string_view marker, bool is_token,
                                   std::size_t latest_start) const {
  if (marker.empty() || text_.back() != marker.back()) return false;
  const std::size_t floor = is_token ? std::max(marker_floor_, last_push_) : marker_floor_;
  return std::string_view(text_).substr(floor).ends_with(marker) &&
         text_.size() - marker.size() <= latest_start;
}

void TextDecoder::hide_marker(std::string_view marker) {
  std::fill_n(labels_.rbegin(), marker.size(), Label::kMarker);
  marker_floor_ = text_.size();
}

std::size_t TextDecoder::partial_bytes(std::string_view marker, std::size_t latest_start) const {
  if (marker.empty()) return 0;
  std::size_t bytes = std::min(text_.size() - marker_floor_, marker.size() - 1);
  for (; bytes > 0 && text_.size() - bytes <= latest_start; --bytes) {
    if (text_.ends_with(marker.substr(0, bytes))) return bytes;
  }
  return 0;
}

std::size_t TextDecoder::partial_opener_bytes() const {
  return markers_->open_is_token || closed_itself_ ? 0 : partial_bytes(markers_->open, first_word_);
}

std::size_t TextDecoder::partial_closer_bytes() const {
  if (markers_->close_is_token) return 0;
  return partial_bytes(markers_->close, latest_closer_start());
}

std::size_t TextDecoder::partial_frame_bytes() const {
  const AnswerFrame& frame = markers_->frame;
  if (thinking_) return 0;
  if (framing_ == Framing::kAwaited) return partial_bytes(frame.open, first_word_);
  if (framing_ != Framing::kInside) return 0;
  // Even the whole closing tag is held back, until the next token shows whether the turn ends.
  return text_.ends_with(frame.close) ? frame.close.size() : partial_bytes(frame.close, kNowhere);
}

std::size_t TextDecoder::partial_marker_bytes() const {
  if (!markers_) return 0;
  return std::max({partial_opener_bytes(), partial_closer_bytes(), partial_frame_bytes()});
}

std::string_view TextDecoder::missing_header() const {
  const AnswerFrame& frame = markers_->frame;
  if (!frame.headers || thinking_ || framing_ == Framing::kInside) return {};
  const std::string_view header = frame.open;
  const bool has_begun = framing_ == Framing::kInHeader && header_bytes_ < header.size() &&
                         text_.ends_with(header.substr(0, header_bytes_));
  return header.substr(has_begun ? header_bytes_ : 0);
}

std::size_t TextDecoder::before_partial_marker() const {
  return text_.size() - (finished_ ? 0 : partial_marker_bytes());
}

bool TextDecoder::may_open() const {
  return !thinking_ && !closed_itself_ && !markers_->open.empty() &&
         (first_word_ == kNowhere || partial_opener_bytes() > 0);
}

bool TextDecoder::would_lead_to_thinking(std::string_view bytes) const {
  TextDecoder trial = fork();
  trial.push(bytes, false, Source::kSampled);
  if (trial.thinking_) return true;
  // An incomplete character has produced no text yet, and so would be mistaken for white space.
  const bool is_whole = trial.raw_text() == bytes;
  return is_whole && trial.may_open() && trial.marker_floor_ <= trial.own_begin_;
}

TextDecoder::Closing TextDecoder::would_close(std::string_view bytes) const {
  if (!thinking_ || bytes.find(markers_->close.back()) == std::string_view::npos)
    return Closing::kNo;
  const std::size_t closing = closing_bytes(bytes);
  if (closing == 0) return Closing::kNo;
  return closing <= markers_->close.size() ? Closing::kAtOnce : Closing::kAfterThinking;
}

std::size_t TextDecoder::closing_bytes(std::string_view bytes) const {
  // A marker that has to be a single token would never be found by the loop below, which pushes one
  // byte at a time.
  if (markers_->close_is_token) {
    const std::size_t start = bytes.find(markers_->close);
    return start == std::string_view::npos ? 0 : start + markers_->close.size();
  }
  TextDecoder trial = fork();
  for (std::size_t taken = 1; taken <= bytes.size(); ++taken) {
    if (trial.push(bytes.substr(taken - 1, 1), false, Source::kSampled).closed) return taken;
  }
  return 0;
}

bool TextDecoder::just_had(std::string_view text) const {
  if (text.empty()) return true;
  return text_.find(text, last_push_ - std::min(last_push_, text.size() - 1)) != std::string::npos;
}

// Returns the offset up to which stops can be matched. If stops apply only to the answer, bytes
// that may still become a marker cannot be judged yet.
std::size_t TextDecoder::stop_horizon() const {
  return scope_ == StopScope::kAll ? text_.size() : before_partial_marker();
}

bool TextDecoder::stop_matches(std::string_view stop, std::size_t end) const {
  if (end < stop_floor_ + stop.size()) return false;
  const std::size_t start = end - stop.size();
  if (text_.compare(start, stop.size(), stop) != 0) return false;
  return scope_ == StopScope::kAll ||
         std::ranges::all_of(std::span(labels_).subspan(start, stop.size()), [](Label label) {
           return label != Label::kReasoning && label != Label::kSpecialInThought &&
                  label != Label::kMarker && label != Label::kHeader && label != Label::kHidden;
         });
}

// Returns whether the stop at [start, end) lies wholly in the white space after a closer, and if so
// relabels it. Such a stop is ignored, because it would leave the answer empty.
bool TextDecoder::pass_space_after_closer(std::size_t start, std::size_t end) {
  const auto labels = std::span(labels_).subspan(start, end - start);
  const bool passes = std::ranges::all_of(labels, [](Label label) {
    return label == Label::kSpaceAfterCloser || label == Label::kPassedStop;
  });
  if (passes) std::ranges::fill(labels, Label::kPassedStop);
  return passes;
}

// The stop that ends first wins. Among stops that end at the same byte, the longest wins.
void TextDecoder::match_stops(Stops active) {
  const std::size_t horizon = stop_horizon();
  while (scanned_ < horizon && !active.empty() && !stopped()) {
    ++scanned_;
    for (const std::string& stop : active) {
      const std::size_t start = scanned_ - stop.size();
      if (stop_matches(stop, scanned_) && !pass_space_after_closer(start, scanned_))
        cut_ = std::min(cut_, keeps_stop_ ? scanned_ : start);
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

void TextDecoder::end_turn() {
  thinking_ = after_closer_ = false;
  if (!markers_->frame.headers) framing_ = Framing::kOutside;
}

void TextDecoder::start_turn() {
  thinking_ = thinking_ || markers_->open.empty();
  if (markers_->frame.is_in_every_turn) framing_ = Framing::kAwaited;
  mark_start();
}

void TextDecoder::resume_turn() {
  if (!thinking_ && text_.ends_with('\n')) mark_start();
}

void TextDecoder::forget_for_stops() { stop_floor_ = scanned_ = text_.size(); }

void TextDecoder::finish(Stops active, bool may_have_children) {
  if (!may_have_children) push("", true, Source::kLiteral);
  finished_ = true;
  match_stops(active);
  stops_ = {};
}

std::size_t TextDecoder::read(std::size_t position, Delta& into) const {
  const std::size_t settled =
      std::min({cut_, before_partial_marker(), before_partial_stop(stop_horizon())});
  copy(own_begin_ + position, settled, into);
  return std::max(own_begin_ + position, settled) - own_begin_;
}

void TextDecoder::copy(std::size_t from, std::size_t to, Delta& into) const {
  for (std::size_t at = from; at < to; ++at) {
    Label label = labels_[at];
    const bool is_markup = label == Label::kSpecialInAnswer || label == Label::kHeader;
    if (label == Label::kEndOfSequence) into.markup.ends_turn = true;
    if (is_markup || label == Label::kEndOfSequence)
      label = keeps_special_tokens_ ? Label::kAnswer : Label::kHidden;
    if (label == Label::kSpecialInThought)
      label = keeps_special_tokens_ ? Label::kReasoning : Label::kHidden;
    const bool is_answer = label == Label::kAnswer || label == Label::kSpaceAfterCloser;
    if (is_answer) into.text += text_[at];
    if (is_answer || is_markup) {
      into.markup.text += text_[at];
      into.markup.shown.push_back(is_answer);
    }
    if (label == Label::kReasoning) into.reasoning += text_[at];
    if (label != Label::kHidden) into.text_with_reasoning += text_[at];
  }
}

}  // namespace reasoning_core
