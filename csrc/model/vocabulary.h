#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/digest.h"
#include "model/reply_format.h"
#include "reasoning_core/options.h"

namespace reasoning_core {

constexpr std::size_t kMaxMarkerBytes = 64;
constexpr std::string_view kWhiteSpace = " \t\r\n";

enum class TokenKind : std::uint8_t {
  // The id has no token. It is a padding row of the model, or a gap in the tokenizer's ids.
  kAbsent,
  kText,
  // A special token appears in the raw text, but in neither the answer nor the reasoning.
  kSpecial,
};

// A Piece is what one token id decodes to. Its bytes may be only part of a UTF-8 character.
struct Piece {
  std::string bytes;
  TokenKind kind = TokenKind::kAbsent;
};

// Markers holds the texts that open and close a model's thinking. If `open` is empty, every turn
// starts in thinking.
struct Markers {
  bool operator==(const Markers&) const = default;

  std::string open = "<think>";
  std::string close = "</think>";
  // These tokens spell `close`. The list is empty if the vocabulary cannot spell it.
  std::vector<Token> closer;
  // These flags say whether the model has a single token for each marker. If it does, only that
  // token counts as the marker, and the same text in several tokens is ordinary text.
  bool open_is_token = false;
  bool close_is_token = false;
  // The frame is always the model's own, and `answer_opener` spells its `open`.
  AnswerFrame frame{};
  std::vector<Token> answer_opener{};
};

// A Vocabulary says what each token id stands for. The core uses it to decode tokens to text, and
// to find the tokens of a few fixed phrases. Tokenising a prompt is left to the engine's caller.
struct Vocabulary {
  std::vector<Piece> pieces;  // [vocab_size]
  // These are all the end-of-sequence tokens.
  std::vector<Token> eos;
  // This is true if the tokenizer puts a space before the first word, as SentencePiece does. That
  // space is not part of the text.
  bool has_leading_space = false;

  // finish() derives the fields of this group from `pieces`.
  //
  // The mask has bit `id % 32` of word `id / 32` set for each id that is not absent.
  std::vector<std::uint32_t> mask;
  // This is true if any id is absent.
  bool has_gaps = false;
  // These are the model's own thinking markers.
  std::shared_ptr<const Markers> markers;
  // These tokens spell "Wait".
  std::vector<Token> wait;
  // These tokens spell the sentence that the engine feeds by default before it closes a thought.
  std::vector<Token> wrap_up;
  // These tokens spell "\n".
  std::vector<Token> line_break;

  // These tokens spell the line breaks that the chat template puts between a thought and its
  // answer.
  std::vector<Token> after_closer;

  // Fills in the derived fields, once `pieces` and `eos` are complete. Without a format, the
  // markers are the known ones that the vocabulary has tokens for.
  void finish(const std::optional<ReplyFormat>& format = {});
  bool contains(Token token) const;
  bool is_eos(Token token) const;
  // Returns the highest id whose piece is exactly `bytes`, if there is one.
  std::optional<Token> find(std::string_view bytes) const;
  // Returns tokens that decode to `text`, by taking the longest matching piece each time. The
  // tokenizer might split the text differently. The result is empty if some byte has no token.
  std::vector<Token> spell(std::string_view text) const;
  // Builds the Markers for texts that a caller chose. Either text may be the model's own marker,
  // and can then still count as a single token.
  Markers markers_of(std::string open, std::string close, std::vector<Token> closer) const;
  // Returns a token's bytes. If the token `starts_text`, the tokenizer's leading space is removed.
  std::string_view bytes(Token token, bool starts_text) const;
  // Returns the text of `tokens` as valid UTF-8, including special tokens.
  std::string decode(std::span<const Token> tokens) const;
  // Vocabularies with equal digests give each id the same bytes. Saved trees store this.
  Digest digest() const;
};

// Reads the vocabulary from the folder's tokenizer.json, or else from its tokenizer.model. The
// end-of-sequence ids are collected from all of the folder's configuration files.
Vocabulary read_vocabulary(const std::filesystem::path& folder, int vocab_size);

}  // namespace reasoning_core
