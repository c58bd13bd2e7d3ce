// The two tokenizer formats, read only as far as each token's bytes.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "model/vocabulary.h"

namespace reasoning_core {

// These fill vocabulary.pieces, which must have the model's size.
void read_tokenizer_json(const std::filesystem::path& path, Vocabulary& vocabulary);
void read_sentencepiece(const std::filesystem::path& path, Vocabulary& vocabulary);

// Ignores an id that the model has no row for.
void set_piece(Vocabulary& vocabulary, Token token, Piece piece);
Piece added_piece(std::string content, bool special);

}  // namespace reasoning_core
