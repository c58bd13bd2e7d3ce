#include "model/reply_format.h"

#include <algorithm>
#include <cctype>
#include <vector>

#include "model/json.h"
#include "model/vocabulary.h"

namespace reasoning_core {
namespace {

struct KnownFormat {
  // A model has this format if it has all these tokens, and its chat template contains the clue.
  std::vector<std::string_view> tokens;
  std::string_view clue;
  ReplyFormat format;
};

std::vector<KnownFormat> known_formats() {
  const Headers harmony{"<|start|>", "assistant", "<|channel|>", "<|message|>", "<|end|>"};
  return {
      // gpt-oss.
      {{"<|start|>", "<|channel|>", "<|message|>", "<|end|>"},
       "",
       {"<|channel|>analysis<|message|>",
        "<|end|>",
        {"<|start|>assistant<|channel|>final<|message|>", "", harmony}}},
      // Gemma 4.
      {{"<|channel>", "<channel|>"}, "", {"<|channel>thought\n", "<channel|>"}},
      // Granite 3.3, and then 3.2.
      {{}, "<response></response> for", {"<think>", "</think>", {"<response>", "</response>"}}},
      {{}, "Here is my thought process:", {"Here is my thought process:", "Here is my response:"}},
      // Qwen, DeepSeek, GLM, Kimi, MiniMax, Nemotron and most others.
      {{"<think>", "</think>"}, "", {"<think>", "</think>"}},
      // Mistral.
      {{"[THINK]", "[/THINK]"}, "", {"[THINK]", "[/THINK]"}},
      // EXAONE.
      {{"<thought>", "</thought>"}, "", {"<thought>", "</thought>"}},
  };
}

std::string trimmed(std::string_view text) {
  const std::size_t first = text.find_first_not_of(kWhiteSpace);
  if (first == std::string_view::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(kWhiteSpace) + 1 - first));
}

// Returns the one text that a regular expression matches, apart from white space at its ends. The
// result is empty if the expression can match other texts too.
std::string fixed_text_of(std::string_view pattern) {
  for (const std::string_view space : {R"(\s*)", R"(\n?)", R"(\n*)", "\n?", "\n*"}) {
    if (pattern.starts_with(space)) pattern.remove_prefix(space.size());
    if (pattern.ends_with(space)) pattern.remove_suffix(space.size());
  }
  std::string text;
  bool is_escaped = false;
  for (const char letter : pattern) {
    if (is_escaped) {
      if (letter != 'n' && std::isalnum(static_cast<unsigned char>(letter))) return {};
      text += letter == 'n' ? '\n' : letter;
    } else if (std::string_view("^$.|?*+()[]{}").find(letter) != std::string_view::npos) {
      return {};
    } else if (letter != '\\') {
      text += letter;
    }
    is_escaped = !is_escaped && letter == '\\';
  }
  return text;
}

// Returns the text of a field's "open" or "close", without white space at its ends. The result is
// empty if the field has no fixed text for it.
std::string delimiter_of(const Fields& field, const std::string& key) {
  const Json* given = field.find(key);
  if (!given) return trimmed(fixed_text_of(field.text(key + "_pattern").value_or("")));
  const Json& first = given->is_array() && !given->empty() ? given->front() : *given;
  if (!first.is_string()) field.reject(key, "a string or a list of strings", *given);
  return trimmed(first.get<std::string>());
}

// Returns whether the decoder can tell these two markers apart, and hold either one back.
bool are_usable(const std::string& open, const std::string& close) {
  return !open.empty() && !close.empty() &&
         std::max(open.size(), close.size()) <= kMaxMarkerBytes &&
         open.find(close) == std::string::npos && close.find(open) == std::string::npos;
}

}  // namespace

ReplyFormat known_reply_format(const Vocabulary& vocabulary, std::string_view chat_template) {
  const auto is_token = [&](std::string_view text) { return vocabulary.find(text).has_value(); };
  for (const KnownFormat& known : known_formats()) {
    if (chat_template.find(known.clue) != std::string_view::npos &&
        std::ranges::all_of(known.tokens, is_token)) {
      return known.format;
    }
  }
  return {};
}

ReplyFormat with_response_template(ReplyFormat format, const Fields& response_template,
                                   const Vocabulary& vocabulary) {
  // A response_template cannot describe headers, so it has nothing to add to a format with them.
  if (format.frame.headers) return format;
  const Fields fields = response_template.object("fields");
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    const Fields field = fields.object(name);
    const std::string open = delimiter_of(field, "open"), close = delimiter_of(field, "close");
    if (!are_usable(open, close)) continue;
    if (open != trimmed(format.open)) format.open = open;
    format.close = close;
  }
  const Fields content = fields.object("content");
  const std::string open = delimiter_of(content, "open"), close = delimiter_of(content, "close");
  if (are_usable(open, close)) {
    // An end-of-sequence token is left out of the answer in any case.
    const std::optional<Token> closer = vocabulary.find(close);
    format.frame = {open, closer && vocabulary.is_eos(*closer) ? "" : close};
    format.frame.is_in_every_turn = true;
  }
  return format;
}

}  // namespace reasoning_core
