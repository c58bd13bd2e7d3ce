// read_vocabulary() uses these readers for the tokenizer formats: Hugging Face's tokenizer.json,
// SentencePiece's tokenizer.model and Kimi's tiktoken.model. They read only what is needed to
// decode each token to bytes.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "model/vocabulary.h"

namespace reasoning_core {

// The readers fill in vocabulary.pieces, which must already have the model's vocabulary size, and
// set vocabulary.has_leading_space.
void read_tokenizer_json(const std::filesystem::path& path, Vocabulary& vocabulary);
void read_sentencepiece(const std::filesystem::path& path, Vocabulary& vocabulary);
void read_tiktoken(const std::filesystem::path& path, Vocabulary& vocabulary);

// Sets the piece of `token`. An id that is beyond the model's vocabulary size is ignored.
void set_piece(Vocabulary& vocabulary, Token token, Piece piece);
// Returns the piece for one of a tokenizer's added tokens, whose content is its text as it stands.
Piece added_piece(std::string content, bool special);

}  // namespace reasoning_core
