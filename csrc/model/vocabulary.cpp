#include "model/vocabulary.h"

#include <algorithm>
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

// docs/thinking.md has the trials that chose this wording.
constexpr std::string_view kWrapUp =
    "\n\nI have to stop thinking here, so I will give my answer now, briefly.\n";
constexpr std::size_t kMaxTemplateBytes = std::size_t{128} << 20;

void add_eos(Vocabulary& vocabulary, Token token) {
  if (!vocabulary.contains(token) || vocabulary.is_eos(token)) return;
  vocabulary.eos.push_back(token);
  vocabulary.pieces[token].kind = TokenKind::kSpecial;
}

void add_eos_ids(const fs::path& path, Vocabulary& vocabulary) {
  const Json json = read_optional_json(path);
  const Fields whole(json, path.string());
  for (const Fields& config : {whole, whole.object("text_config")}) {
    const Json* ids = config.find("eos_token_id");
    if (!ids) continue;
    // Iterating over a single number visits it once, so this handles both one id and a list.
    for (const Json& id : *ids)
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

// Only a tokenizer.json holds the added tokens. For the others, they are read from
// added_tokens.json and tokenizer_config.json.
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

Markers markers_for(const ReplyFormat& format, const Vocabulary& vocabulary) {
  Markers markers{format.open, format.close, vocabulary.spell(format.close)};
  markers.open_is_token = vocabulary.find(format.open).has_value();
  markers.close_is_token = markers.closer.size() == 1;
  markers.frame = format.frame;
  markers.answer_opener = vocabulary.spell(format.frame.open);
  return markers;
}

void set_kind(Vocabulary& vocabulary, const std::string& text, TokenKind kind) {
  const std::optional<Token> token = vocabulary.find(text);
  if (token && !vocabulary.is_eos(*token)) vocabulary.pieces[*token].kind = kind;
}

std::string template_source(const fs::path& folder, const Fields& config) {
  const fs::path path = folder / "chat_template.jinja";
  if (file_exists(path)) return File(path).read_all(kMaxTemplateBytes);
  const Json* stored = config.find("chat_template");
  if (!stored) return {};
  std::string source;
  // Iterating over a single string visits it once, so this handles both one template and a list.
  for (const Json& entry : *stored) {
    const Json& text = entry.contains("template") ? entry["template"] : entry;
    if (text.is_string()) source += text.get<std::string>();
  }
  return source;
}

// Returns the line breaks that follow the closing marker in a chat template's source. The source
// may have them literally, or escaped within a string.
std::string_view line_breaks_after(const std::string& close, const std::string& source) {
  const auto has = [&](const char* after) {
    return source.find(close + after) != std::string::npos;
  };
  if (has("\n\n") || has("\\n\\n")) return "\n\n";
  return has("\n") || has("\\n") ? "\n" : "";
}

}  // namespace

void Vocabulary::finish(const std::optional<ReplyFormat>& format) {
  markers = std::make_shared<Markers>(
      markers_for(format ? *format : known_reply_format(*this, ""), *this));
  if (const auto& headers = markers->frame.headers) {
    for (const std::string& text : {headers->start, headers->channel, headers->body, headers->end})
      set_kind(*this, text, TokenKind::kSpecial);
  } else {
    // A marker is ordinary text where it cannot open or close a thought, such as within an answer.
    // A special token would be hidden there, so the markers' tokens are made text tokens.
    set_kind(*this, markers->open, TokenKind::kText);
    set_kind(*this, markers->close, TokenKind::kText);
  }
  wait = spell("Wait");
  wrap_up = spell(kWrapUp);
  line_break = spell("\n");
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

// The search starts from the end, where the added tokens are.
std::optional<Token> Vocabulary::find(std::string_view bytes) const {
  for (Token token = count_of(pieces) - 1; token >= 0; --token) {
    if (contains(token) && pieces[token].bytes == bytes) return token;
  }
  return std::nullopt;
}

std::vector<Token> Vocabulary::spell(std::string_view text) const {
  std::vector<Token> tokens;
  while (!text.empty()) {
    std::size_t longest = 0;
    Token best = 0;
    for (Token token = 0; token < count_of(pieces); ++token) {
      const std::string& piece = pieces[token].bytes;
      // Among equal pieces the later id wins, since SentencePiece's byte-fallback tokens come
      // first.
      if (piece.size() < longest || !text.starts_with(piece)) continue;
      longest = piece.size();
      best = token;
    }
    if (longest == 0) return {};
    tokens.push_back(best);
    text.remove_prefix(longest);
  }
  return tokens;
}

Markers Vocabulary::markers_of(std::string open, std::string close,
                               std::vector<Token> closer) const {
  const bool open_is_token = markers->open_is_token && open == markers->open;
  const bool close_is_token = close == markers->close && closer.size() == 1;
  return {std::move(open), std::move(close), std::move(closer),     open_is_token,
          close_is_token,  markers->frame,   markers->answer_opener};
}

std::string_view Vocabulary::bytes(Token token, bool starts_text) const {
  std::string_view piece = pieces[token].bytes;
  if (starts_text && has_leading_space && piece.starts_with(' ')) piece.remove_prefix(1);
  return piece;
}

Digest Vocabulary::digest() const {
  Sha256 hash;
  for (Token token = 0; token < count_of(pieces); ++token) {
    if (contains(token)) hash.add(token).add_list(bytes(token, false));
  }
  return hash.finish();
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
  } else if (file_exists(folder / "tiktoken.model")) {
    read_tiktoken(folder / "tiktoken.model", vocabulary);
    add_listed_tokens(folder, config, vocabulary);
  } else {
    fail(ErrorCode::kNotFound, folder.string(),
         " has neither tokenizer.json nor tokenizer.model nor tiktoken.model");
  }
  const fs::path map_path = folder / "special_tokens_map.json";
  const Json map = read_optional_json(map_path);
  add_named_eos(config.find("eos_token") ? config : Fields(map, map_path.string()), vocabulary);
  add_eos_ids(folder / "generation_config.json", vocabulary);
  add_eos_ids(folder / "config.json", vocabulary);
  const std::string source = template_source(folder, config);
  vocabulary.finish(with_response_template(known_reply_format(vocabulary, source),
                                           config.object("response_template"), vocabulary));
  // The closer of a format with headers is followed at once by the next header.
  if (!vocabulary.markers->frame.headers)
    vocabulary.after_closer =
        vocabulary.spell(line_breaks_after(vocabulary.markers->close, source));
  return vocabulary;
}

}  // namespace reasoning_core
