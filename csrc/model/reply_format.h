// This header describes how each family marks the thinking and the answer in its replies. The
// formats of tool calls are in the Python package, which reads them from a reply's Markup.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace reasoning_core {

class Fields;
struct Vocabulary;

// Headers names the tokens of a format in which a turn is a series of messages, as in Harmony. Each
// message is `start`, `role`, `channel` and its name, `body`, the text, and `end`. The part before
// the text is the message's header, which is neither thinking nor answer.
struct Headers {
  bool operator==(const Headers&) const = default;

  std::string start, role, channel, body, end;
};

// An AnswerFrame is the text that a model writes around its answer. Most models write none.
struct AnswerFrame {
  bool operator==(const AnswerFrame&) const = default;

  // If there are headers, `open` is the whole header of the answer's message. Otherwise it is a tag
  // that follows the thought, and `close` is the tag that ends the turn.
  std::string open{}, close{};
  std::optional<Headers> headers{};
  // If this is true, the model writes the tags in a turn without a thought too.
  bool is_in_every_turn = false;
};

struct ReplyFormat {
  // These are the thinking markers.
  std::string open = "<think>", close = "</think>";
  AnswerFrame frame{};
};

// Returns the first known format whose tokens the vocabulary has, and whose clue is in the source
// of the chat template. Without one, the format is <think> and </think>.
ReplyFormat known_reply_format(const Vocabulary& vocabulary, std::string_view chat_template);

// Returns `format`, with the markers and the frame that a checkpoint's own response_template gives
// in its place. A pattern is used only if it stands for one fixed text, since the engine must be
// able to write a marker as well as to find it.
ReplyFormat with_response_template(ReplyFormat format, const Fields& response_template,
                                   const Vocabulary& vocabulary);

}  // namespace reasoning_core
