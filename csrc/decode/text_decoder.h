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

// A TextDecoder is the incremental detokeniser of one node, and is part of its Trace. It turns the
// bytes of the node's tokens into valid UTF-8, splits that text into reasoning and answer, and cuts
// it at a stop string.
//
// The thinking markers (the "opener" and the "closer") and the stops are matched in the text, so it
// does not matter how they fall into tokens. Each byte is labelled as it arrives, and relabelled if
// it turns out to be part of a marker. A byte is "settled" once nothing that follows could hide it,
// and only settled bytes are streamed.
//
// A marker counts only where the model can mean it, and is ordinary text elsewhere. The closer
// counts within a thought. Both markers count at a "start", which is a place where only white space
// has come since the turn began or a thought opened or closed. The exception is that a model that
// has closed its own thought cannot open another. "Given" text, which is a prompt or an append, may
// also open a thought anywhere.
//
// The model's AnswerFrame is left out of the answer too. In a format with headers, each message is
// a start, so a turn may have several thoughts.
class TextDecoder {
 public:
  // Pushed describes the effect of the one token that was passed to push().
  struct Pushed {
    // The token is inside thinking, and is not known to consist only of a marker.
    bool is_thinking = false;
    // The token has answer text other than white space.
    bool is_answer = false;
    // The token opened or closed a thought.
    bool changed_phase = false;
    // The token closed a thought.
    bool closed = false;
    // If the token closed a thought, this many bytes of the closer came in earlier tokens.
    std::size_t marker_bytes = 0;
  };
  // A Source says who wrote a token: the model (kSampled), a governor (kFed) or the caller
  // (kGiven). kLiteral is for text that cannot be part of a marker, such as a chat's messages or a
  // constrained answer.
  enum class Source : std::uint8_t { kSampled, kFed, kGiven, kLiteral };
  // Closing says whether a token would close the thought. With kAtOnce the token has nothing before
  // the closer, and with kAfterThinking it has some reasoning first.
  enum class Closing : std::uint8_t { kNo, kAtOnce, kAfterThinking };
  using Stops = std::span<const std::string>;

  // Returns the text of consecutive nodes, as if they were one node. Only the last node's stop is
  // trimmed, and with `keeps_stop` not even that.
  static Delta read_path(std::span<const TextDecoder* const> path, bool keeps_stop = false);

  // Returns the decoder that a child starts with. It has the same state, no text of its own, and no
  // stops. This takes constant time.
  TextDecoder fork() const;

  // Sets the thinking markers, and whether the text is now inside a thought. This must be called
  // before the first push(), except on a fork, which inherits both.
  void use_markers(std::shared_ptr<const Markers> markers, bool thinking);
  // Sets the stop strings, so that read() holds back text that may become one. `stops` must outlive
  // the decoder's last push().
  void watch_for(Stops stops, StopScope scope);
  // Chooses whether this node's text shows the stop that ended it and its special tokens, both of
  // which are otherwise left out. Forks do not inherit the choice.
  void keep(bool stop, bool special_tokens);
  // Adds the bytes of one token. `special` says whether it is a special token.
  Pushed push(std::string_view bytes, bool special, Source source);
  // Records that the token which was just pushed is an end-of-sequence token.
  void end_sequence();
  // Searches the text that is new since the last call for the `active` stops, and cuts the text at
  // the first match. `active` is a subset of the watched stops. The others are not matched in this
  // text, now or later.
  void match_stops(Stops active);
  // Hides the unfinished marker at the end of the text, if there is one. Its bytes then count as
  // neither a marker nor text.
  void hide_partial_marker();
  // Stops the text here, so that nothing that is pushed later is shown.
  void cut();
  // Ends the turn, and any thought that it left open. An end-of-sequence token in given text has
  // this effect.
  void end_turn();
  // Records that given text has brought the model to a new turn, which is a start.
  void start_turn();
  // Records that given text has ended in the middle of a turn. If that text ends with a line break,
  // as a tool's result does, the model may open a thought again.
  void resume_turn();
  // Prevents any stop from matching if it begins in the text so far.
  void forget_for_stops();
  // Ends the node, which settles all the text that was held back, and matches the `active` stops a
  // last time. An incomplete character is left for the children to finish if `may_have_children` is
  // true, and otherwise becomes U+FFFD.
  void finish(Stops active, bool may_have_children);

  bool stopped() const { return cut_ != kNowhere; }
  bool thinking() const { return thinking_; }
  const std::shared_ptr<const Markers>& markers() const { return markers_; }
  // Returns how many bytes at the end of the text may yet become a marker.
  std::size_t partial_marker_bytes() const;
  // Returns whether the model is at a start, outside thinking, and can still write the opener.
  bool may_open() const;
  // Returns what is still to be written of the answer's header. The result is empty if the format
  // has no headers, or if the text is already within a message.
  std::string_view missing_header() const;
  // Returns whether pushing these bytes would open a thought, or leave may_open() true.
  bool would_lead_to_thinking(std::string_view bytes) const;
  Closing would_close(std::string_view bytes) const;
  // Returns how many of `bytes` it takes to reach the end of the closer, or 0 if they would not
  // close the thought.
  std::size_t closing_bytes(std::string_view bytes) const;
  // Returns whether an occurrence of `text` ends within the last token. This is always true for
  // empty text.
  bool just_had(std::string_view text) const;
  // Returns all of this node's own text, including markers, special tokens and stops.
  std::string_view raw_text() const { return std::string_view(text_).substr(own_begin_); }
  // Appends the settled text from offset `position` of raw_text() onwards to `into`. Returns the
  // offset at which the next read should start.
  std::size_t read(std::size_t position, Delta& into) const;

 private:
  enum class Label : std::uint8_t {
    kAnswer,
    kReasoning,
    kSpecialInAnswer,
    kSpecialInThought,
    kHeader,
    kEndOfSequence,
    // This white space follows a closer. It is shown in the answer, but a stop that lies wholly in
    // it is ignored.
    kSpaceAfterCloser,
    // This white space follows a closer and matched a stop that was ignored. It is left out of the
    // answer, which must not contain a stop.
    kPassedStop,
    kMarker,
    kHidden,
  };
  // A Framing says where the end of the text is in the model's AnswerFrame. kAwaited is only
  // for a frame of tags, and kInHeader only for one of headers.
  enum class Framing : std::uint8_t { kOutside, kAwaited, kInHeader, kInside };
  static constexpr std::size_t kNowhere = std::string::npos;

  void add_byte(char byte, bool special, Source source);
  void match_markers(Source source, Pushed& pushed);
  // These two follow the headers. One is called before a token's bytes are added, and one after.
  void begin_header(std::string_view token);
  void end_header(std::string_view token);
  // Makes the end of the text a start, at which the model may also open a thought again.
  void mark_start();
  // Returns the highest offset at which a closer may begin and still count.
  std::size_t latest_closer_start() const;
  bool ends_with_marker(std::string_view marker, bool is_token, std::size_t latest_start) const;
  void hide_marker(std::string_view marker);
  std::size_t partial_bytes(std::string_view marker, std::size_t latest_start) const;
  std::size_t partial_opener_bytes() const;
  std::size_t partial_closer_bytes() const;
  std::size_t partial_frame_bytes() const;
  std::size_t before_partial_marker() const;
  std::size_t before_partial_stop(std::size_t end) const;
  bool stop_matches(std::string_view stop, std::size_t end) const;
  bool pass_space_after_closer(std::size_t start, std::size_t end);
  std::size_t stop_horizon() const;
  void copy(std::size_t from, std::size_t to, Delta& into) const;

  // This holds the end of the ancestors' text, in which a marker or a stop may have begun, followed
  // by this node's own text.
  std::string text_;
  // Each byte of text_ has one label.
  std::vector<Label> labels_;
  // The fields of this group are offsets in text_.
  //
  // This node's own text begins here.
  std::size_t own_begin_ = 0;
  // No marker may begin before this offset.
  std::size_t marker_floor_ = 0;
  // No stop may begin before this offset.
  std::size_t stop_floor_ = 0;
  // match_stops() has dealt with all the stops that end at or before this offset.
  std::size_t scanned_ = 0;
  // The last token's text begins here.
  std::size_t last_push_ = 0;
  // The text that is shown ends here. The offset is kNowhere until the text has been stopped.
  std::size_t cut_ = kNowhere;
  // This is the first byte since the last start that is not white space, or kNowhere if there is
  // none yet.
  std::size_t first_word_ = kNowhere;

  Utf8Stream utf8_;
  std::shared_ptr<const Markers> markers_;
  Stops stops_;
  StopScope scope_ = StopScope::kAll;
  Framing framing_ = Framing::kOutside;
  // The current header has this many bytes so far.
  std::size_t header_bytes_ = 0;
  bool thinking_ = false;
  // This is true while only white space has followed a closer.
  bool after_closer_ = false;
  // This is true if the model closed its own thought, and so may not open another.
  bool closed_itself_ = false;
  bool finished_ = false;
  bool keeps_stop_ = false;
  bool keeps_special_tokens_ = false;
};

}  // namespace reasoning_core
