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
  enum class Closing : std::uint8_t { kNo, kAtOnce, kAfterThinking };

  // The start of a child: the same state, no text of its own, and no stops. It takes O(1).
  TextDecoder fork() const;

  // Before the first push, unless it is a fork.
  void use_markers(std::shared_ptr<const Markers> markers, bool thinking);
  // `stops` must outlive the decoder's last push.
  void watch_for(std::span<const std::string> stops, StopScope scope);
  // `literal` bytes are part of no marker.
  Pushed push(std::string_view bytes, bool special, bool literal = false);
  // Looks for a stop in what is new. Unless `may_stop`, those that end there are passed over.
  void match_stops(bool may_stop);
  // What has come of a marker will not be finished, and is no text either.
  void hide_partial_marker();
  // Nothing pushed from here on is shown.
  void cut();
  // End-of-sequence in given text ends a turn, and with it any thinking that the turn left open.
  void end_turn();
  // Given text has brought the model to its turn.
  void start_turn();
  // No stop may begin in the text so far.
  void forget_for_stops();
  // The node's end: all that was held back is settled. An incomplete character is left for the
  // children to finish, unless there will be none.
  void finish(bool may_stop, bool may_have_children);

  bool stopped() const { return cut_ != std::string::npos; }
  bool thinking() const { return thinking_; }
  const std::shared_ptr<const Markers>& markers() const { return markers_; }
  // The bytes at the end that may yet become a marker.
  std::size_t partial_marker_bytes() const;
  Closing would_close(std::string_view bytes) const;
  // For bytes that would close: whether more than white space follows the marker.
  bool would_answer(std::string_view bytes) const;
  // Whether `text` ends within the last token. Empty text always does.
  bool just_had(std::string_view text) const;
  std::string_view raw_text() const { return std::string_view(text_).substr(own_); }
  // Appends the settled text from `position` in raw_text() on, and returns where it ends.
  std::size_t read(std::size_t position, Delta& into) const;
  // Appends all of it, as if there had been no stop.
  void read_past_stop(Delta& into) const;

 private:
  enum class Label : std::uint8_t { kAnswer, kReasoning, kSpecialInAnswer, kMarker, kHidden };

  void copy(std::size_t from, std::size_t to, Delta& into) const;
  std::string after_partial_marker(std::string_view bytes) const;
  bool match_marker(std::string_view marker);
  std::size_t before_partial_marker() const;
  std::size_t before_partial_stop(std::size_t end) const;
  bool stop_matches(std::string_view stop, std::size_t end) const;
  std::size_t stop_horizon() const;

  std::string text_;  // The end of the ancestors' text, then this node's own.
  std::vector<Label> labels_;
  // All of these are offsets in text_.
  std::size_t own_ = 0;
  std::size_t marker_floor_ = 0;  // No marker begins before it.
  std::size_t stop_floor_ = 0;    // No stop begins before it.
  std::size_t scanned_ = 0;       // Stops that end up to here have been looked for.
  std::size_t last_push_ = 0;
  std::size_t cut_ = std::string::npos;

  Utf8Stream utf8_;
  std::shared_ptr<const Markers> markers_;
  std::span<const std::string> stops_;
  StopScope scope_ = StopScope::kAll;
  bool thinking_ = false;
  bool finished_ = false;
};

}  // namespace reasoning_core
