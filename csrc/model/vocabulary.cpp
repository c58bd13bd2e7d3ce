#include "model/vocabulary.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/file.h"
#include "base/numeric.h"
#include "base/utf8.h"
#include "model/json.h"
#include "model/spec.h"
#include "model/tokenizer_files.h"

namespace reasoning_core {
namespace {

namespace fs = std::filesystem;

void add_eos(Vocabulary& vocabulary, Token token) {
  if (!vocabulary.contains(token) || vocabulary.is_eos(token)) return;
  vocabulary.eos.push_back(token);
  vocabulary.pieces[token].kind = TokenKind::kSpecial;
}

void add_eos_ids(const fs::path& path, Vocabulary& vocabulary) {
  const Json json = read_optional_json(path);
  const Fields config(json, path.string());
  const Json* ids = config.find("eos_token_id");
  if (!ids) return;
  for (const Json& id : *ids) {  // A number iterates as a list of one.
    add_eos(vocabulary, config.as_integer(id, "eos_token_id", -1, kMaxVocabulary));
  }
}

void add_named_eos(const Fields& config, Vocabulary& vocabulary) {
  const Json* entry = config.find("eos_token");
  if (!entry) return;
  const auto name =
      entry->is_object() ? config.object("eos_token").text("content") : config.text("eos_token");
  if (const auto token = vocabulary.find(name.value_or(""))) add_eos(vocabulary, *token);
}

// Beside a tokenizer.model, added tokens are listed in files of their own.
void add_listed_tokens(const fs::path& folder, const Fields& config, Vocabulary& vocabulary) {
  const fs::path path = folder / "added_tokens.json";
  const Json json = read_optional_json(path);
  const Fields added(json, path.string());
  for (const auto& [content, id] : json.items()) {
    set_piece(vocabulary, added.as_integer(id, content, 0, kMaxVocabulary),
              added_piece(content, false));
  }
  const Fields listed = config.object("added_tokens_decoder");
  for (const auto& [id, entry] : listed.json().items()) {
    const Fields token(entry, config.source());
    set_piece(vocabulary,
              config.as_integer(Json::parse(id, nullptr, false), "a token id", 0, kMaxVocabulary),
              added_piece(token.required(token.text("content"), "content"),
                          token.flag("special").value_or(false)));
  }
}

// By the longest piece each time. Empty if a byte has none.
std::vector<Token> spell(const Vocabulary& vocabulary, std::string_view text) {
  std::vector<Token> tokens;
  while (!text.empty()) {
    std::size_t longest = 0;
    Token best = 0;
    for (Token token = 0; token < count_of(vocabulary.pieces); ++token) {
      const std::string& bytes = vocabulary.pieces[token].bytes;
      if (bytes.size() <= longest || !text.starts_with(bytes)) continue;
      longest = bytes.size();
      best = token;
    }
    if (longest == 0) return {};
    tokens.push_back(best);
    text.remove_prefix(longest);
  }
  return tokens;
}

// The first pair that the model has tokens for, or else the usual one.
Markers find_markers(const Vocabulary& vocabulary) {
  constexpr std::array<std::pair<const char*, const char*>, 3> kKnown{
      {{"<think>", "</think>"}, {"[THINK]", "[/THINK]"}, {"<thought>", "</thought>"}}};
  for (const auto& [open, close] : kKnown) {
    const auto closer = vocabulary.find(close);
    if (closer && vocabulary.find(open)) return {open, close, {*closer}};
  }
  Markers usual;
  usual.closer = spell(vocabulary, usual.close);
  return usual;
}

}  // namespace

void Vocabulary::finish() {
  markers = std::make_shared<Markers>(find_markers(*this));
  wait = spell(*this, "Wait");
  mask.assign(ceil_div(count_of(pieces), 32), 0);
  has_gaps = false;
  for (Token token = 0; token < count_of(pieces); ++token) {
    mask[token / 32] |= (contains(token) ? 1U : 0U) << (token % 32);
    has_gaps = has_gaps || !contains(token);
  }
}

bool Vocabulary::contains(Token token) const {
  return token >= 0 && token < count_of(pieces) && pieces[token].kind != TokenKind::kAbsent;
}

bool Vocabulary::is_eos(Token token) const { return std::ranges::count(eos, token) > 0; }

// Searches from the end, where added tokens are.
std::optional<Token> Vocabulary::find(std::string_view bytes) const {
  for (Token token = count_of(pieces) - 1; token >= 0; --token) {
    if (contains(token) && pieces[token].bytes == bytes) return token;
  }
  return std::nullopt;
}

std::string_view Vocabulary::bytes(Token token, bool starts_text) const {
  std::string_view piece = pieces[token].bytes;
  if (starts_text && has_leading_space && piece.starts_with(' ')) piece.remove_prefix(1);
  return piece;
}

std::string Vocabulary::decode(std::span<const Token> tokens) const {
  std::string text;
  Utf8Stream stream;
  for (std::size_t i = 0; i < tokens.size(); ++i) stream.push(bytes(tokens[i], i == 0), text);
  stream.flush(text);
  return text;
}

Vocabulary read_vocabulary(const fs::path& folder, int vocab_size) {
  Vocabulary vocabulary;
  vocabulary.pieces.resize(vocab_size);
  const fs::path config_path = folder / "tokenizer_config.json";
  const Json json = read_optional_json(config_path);
  const Fields config(json, config_path.string());
  if (file_exists(folder / "tokenizer.json")) {
    read_tokenizer_json(folder / "tokenizer.json", vocabulary);
  } else if (file_exists(folder / "tokenizer.model")) {
    read_sentencepiece(folder / "tokenizer.model", vocabulary);
    add_listed_tokens(folder, config, vocabulary);
  } else {
    fail(ErrorCode::kNotFound, folder.string(), " has neither tokenizer.json nor tokenizer.model");
  }
  const fs::path map_path = folder / "special_tokens_map.json";
  const Json map = read_optional_json(map_path);
  add_named_eos(config.find("eos_token") ? config : Fields(map, map_path.string()), vocabulary);
  add_eos_ids(folder / "generation_config.json", vocabulary);
  add_eos_ids(folder / "config.json", vocabulary);
  vocabulary.finish();
  return vocabulary;
}

}  // namespace reasoning_core
