#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/utf8.h"
#include "model/vocabulary.h"
#include "reasoning_core/results.h"

namespace reasoning_core {

constexpr std::size_t kMaxStopBytes = 256;
constexpr std::size_t kMaxMarkerBytes = 64;
constexpr std::string_view kWhiteSpace = " \t\r\n";

// Turns one node's bytes into text: valid UTF-8, split into reasoning and answer, cut at a stop.
//
// Markers and stops are matched in the text, so it does not matter how they fall into tokens. Each
// byte is labelled as it comes and relabelled if it turns out to be part of a marker. Bytes are
// "settled" once nothing that follows could hide them, and only those are streamed.
//
// A marker counts only where the model can mean it. The closer counts within a thought. Both count
// at a "start", where only white space has come since the turn began or a thought opened or closed,
// except that a model that has closed its own thought opens no other. Given text may also open a
// thought anywhere. Elsewhere they are text.
class TextDecoder {
 public:
  // What one token did.
  struct Pushed {
    bool is_thinking = false;  // It is inside thinking, and not known to be all marker.
    bool is_answer = false;    // It has some, other than white space.
    bool changed_phase = false;
    bool closed = false;           // It ended thinking.
    std::size_t marker_bytes = 0;  // How much of a marker that ended it came in earlier tokens.
  };
  // Who wrote a token: the model, a governor or the caller. Literal text is part of no marker.
  enum class Source : std::uint8_t { kSampled, kFed, kGiven, kLiteral };
  enum class Closing : std::uint8_t { kNo, kAtOnce, kAfterThinking };
  using Stops = std::span<const std::string>;

  // The text of consecutive nodes, as if they were one. Only the last one's stop is trimmed.
  static Delta read_path(std::span<const TextDecoder* const> path);

  // The start of a child: the same state, no text of its own, and no stops. It takes O(1).
  TextDecoder fork() const;

  // Before the first push, unless it is a fork.
  void use_markers(std::shared_ptr<const Markers> markers, bool thinking);
  // `stops` must outlive the decoder's last push.
  void watch_for(Stops stops, StopScope scope);
  // Shows what is otherwise left out of this node's text. Forks do not inherit it.
  void keep(bool stop, bool special_tokens);
  Pushed push(std::string_view bytes, bool special, Source source);
  // Looks in what is new for those of the watched stops that are `active`. Others are passed over.
  void match_stops(Stops active);
  // What has come of a marker will not be finished, and is no text either.
  void hide_partial_marker();
  // Nothing pushed from here on is shown.
  void cut();
  // End-of-sequence in given text ends a turn, and with it any thinking that the turn left open.
  void end_turn();
  // Given text has brought the model to its turn.
  void start_turn();
  // Given text has ended within a turn. After a whole line, such as a tool's result, the model may
  // think again.
  void resume_turn();
  // No stop may begin in the text so far.
  void forget_for_stops();
  // The node's end: all that was held back is settled. An incomplete character is left for the
  // children to finish, unless there will be none.
  void finish(Stops active, bool may_have_children);

  bool stopped() const { return cut_ != kNowhere; }
  bool thinking() const { return thinking_; }
  const std::shared_ptr<const Markers>& markers() const { return markers_; }
  // The bytes at the end that may yet become a marker.
  std::size_t partial_marker_bytes() const;
  // Whether the model is at a start, outside thinking, and can still write the opener.
  bool may_open() const;
  // Whether these bytes would open a thought, or leave may_open() true.
  bool would_lead_to_thinking(std::string_view bytes) const;
  Closing would_close(std::string_view bytes) const;
  // For bytes that would close: how many of them it takes to end the marker.
  std::size_t closing_bytes(std::string_view bytes) const;
  // Whether `text` ends within the last token. Empty text always does.
  bool just_had(std::string_view text) const;
  std::string_view raw_text() const { return std::string_view(text_).substr(own_); }
  // Appends the settled text from `position` in raw_text() on, and returns where it ends.
  std::size_t read(std::size_t position, Delta& into) const;

 private:
  enum class Label : std::uint8_t {
    kAnswer,
    kReasoning,
    kSpecialInAnswer,
    kSpecialInThought,
    kSpaceAfterCloser,  // It is shown in the answer, but no stop lies wholly in it.
    kPassedStop,        // Such white space that matched a stop, which the answer must not hold.
    kMarker,
    kHidden,
  };
  static constexpr std::size_t kNowhere = std::string::npos;

  void add_byte(char byte, bool special, Source source);
  void match_markers(Source source, Pushed& pushed);
  void start_afresh();
  std::size_t latest_closer_start() const;
  bool ends_with_marker(std::string_view marker, bool is_token, std::size_t latest_start) const;
  void hide_marker(std::string_view marker);
  std::size_t partial_bytes(std::string_view marker, std::size_t latest_start) const;
  std::size_t partial_opener_bytes() const;
  std::size_t partial_closer_bytes() const;
  std::size_t before_partial_marker() const;
  std::size_t before_partial_stop(std::size_t end) const;
  bool stop_matches(std::string_view stop, std::size_t end) const;
  bool pass_space_after_closer(std::size_t start, std::size_t end);
  std::size_t stop_horizon() const;
  void copy(std::size_t from, std::size_t to, Delta& into) const;

  std::string text_;  // The end of the ancestors' text, then this node's own.
  std::vector<Label> labels_;
  // All of these are offsets in text_.
  std::size_t own_ = 0;
  std::size_t marker_floor_ = 0;  // No marker begins before it.
  std::size_t stop_floor_ = 0;    // No stop begins before it.
  std::size_t scanned_ = 0;       // Stops that end up to here have been looked for.
  std::size_t last_push_ = 0;
  std::size_t cut_ = kNowhere;
  std::size_t first_word_ = kNowhere;  // The first byte since the last start that is not space.

  Utf8Stream utf8_;
  std::shared_ptr<const Markers> markers_;
  Stops stops_;
  StopScope scope_ = StopScope::kAll;
  bool thinking_ = false;
  bool after_closer_ = false;   // Only white space has followed a closer.
  bool closed_itself_ = false;  // The model has closed its thought since the last start.
  bool finished_ = false;
  bool keeps_stop_ = false;
  bool keeps_special_tokens_ = false;
};

}  // namespace reasoning_core
