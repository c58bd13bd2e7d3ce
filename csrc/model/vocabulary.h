#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reasoning_core/options.h"

namespace reasoning_core {

enum class TokenKind : std::uint8_t {
  kAbsent,  // A padding row of the model, or a gap in the tokenizer's ids.
  kText,
  kSpecial,  // Part of the raw text, but of neither the answer nor the reasoning.
};

struct Piece {
  std::string bytes;
  TokenKind kind = TokenKind::kAbsent;
};

// The texts around thinking. With an empty `open`, every turn starts in it.
struct Markers {
  bool operator==(const Markers&) const = default;

  std::string open = "<think>";
  std::string close = "</think>";
  std::vector<Token> closer;  // Spells `close`. Empty if the vocabulary cannot.
  // A model that has a token for its marker does not mean the marker when it spells it in pieces.
  bool open_is_token = false;
  bool close_is_token = false;
};

// What each token id stands for. Encoding text is the caller's job.
struct Vocabulary {
  std::vector<Piece> pieces;  // [vocab_size]
  std::vector<Token> eos;
  // SentencePiece puts a space before the first word, which is not part of the text.
  bool has_leading_space = false;

  // Derived from `pieces` by finish().
  std::vector<std::uint32_t> mask;  // A bit for each id that is not absent.
  bool has_gaps = false;
  std::shared_ptr<const Markers> markers;
  std::vector<Token> wait;        // Spells "Wait".
  std::vector<Token> wrap_up;     // Spells the sentence that a landing feeds by default.
  std::vector<Token> line_break;  // Spells "\n".

  // The line breaks that the chat template puts between a thought and its answer.
  std::vector<Token> after_closer;

  void finish();
  bool contains(Token token) const;
  bool is_eos(Token token) const;
  std::optional<Token> find(std::string_view bytes) const;
  // Takes the longest piece each time. Empty if some byte has no token.
  std::vector<Token> spell(std::string_view text) const;
  // Markers that a caller chose, either of which may be the model's own.
  Markers markers_of(std::string open, std::string close, std::vector<Token> closer) const;
  std::string_view bytes(Token token, bool starts_text) const;
  std::string decode(std::span<const Token> tokens) const;
};

// Reads tokenizer.json or else tokenizer.model, and the end-of-sequence ids of every config.
Vocabulary read_vocabulary(const std::filesystem::path& folder, int vocab_size);

}  // namespace reasoning_core
