#include "model/tokenizer_files.h"

#include <array>
#include <charconv>
#include <optional>
#include <sstream>
#include <utility>

#include "base/file.h"
#include "base/numeric.h"
#include "base/utf8.h"
#include "model/json.h"
#include "model/spec.h"

namespace reasoning_core {
namespace {

constexpr std::string_view kSpaceMark = "\xE2\x96\x81";  // U+2581
constexpr std::size_t kMaxFileBytes = std::size_t{64} << 20;

// Byte-level BPE writes printable bytes as themselves and the other 68, in order, from U+0100.
constexpr auto kByteOfCharacter = [] {
  std::array<int, 256 + 68> table{};
  table.fill(-1);
  int next = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    table[printable ? byte : next++] = byte;
  }
  return table;
}();

std::string from_byte_level(std::string_view name) {
  std::string bytes;
  for (std::string_view rest = name; !rest.empty();) {
    const char32_t character = pop_code_point(rest);
    if (character >= kByteOfCharacter.size() || kByteOfCharacter[character] < 0) {
      return std::string(name);
    }
    bytes += static_cast<char>(kByteOfCharacter[character]);
  }
  return bytes;
}

std::string from_sentencepiece(std::string_view name, bool byte_fallback) {
  if (byte_fallback && name.size() == 6 && name.starts_with("<0x") && name.ends_with('>')) {
    unsigned byte = 0;
    if (std::from_chars(&name[3], &name[5], byte, 16).ptr == &name[5]) {
      return {static_cast<char>(byte)};
    }
  }
  std::string bytes(name);
  for (std::size_t at = 0; (at = bytes.find(kSpaceMark, at)) != std::string::npos;) {
    bytes.replace(at, kSpaceMark.size(), 1, ' ');
  }
  return bytes;
}

// Decoding summarises the steps of a tokenizer.json's "decoder", and applies them to a token's
// name.
struct Decoding {
  bool byte_level = false;
  bool space_mark = false;
  bool byte_fallback = false;
  bool leading_space = false;

  void add_step(const Fields& step) {
    const std::string type = step.text("type").value_or("none");
    if (type == "Sequence") {
      for (const Json& inner : step.array("decoders")) add_step(Fields(inner, step.source()));
    } else if (type == "ByteLevel") {
      byte_level = true;
    } else if (type == "ByteFallback") {
      byte_fallback = true;
    } else if (type == "Metaspace") {
      space_mark = true;
      leading_space =
          step.text("prepend_scheme") != "never" && step.flag("add_prefix_space") != false;
    } else if (type == "Replace" && step.object("pattern").text("String") == kSpaceMark) {
      space_mark = true;
    } else if (type == "Strip") {
      leading_space = step.number("start").value_or(0) > 0;
    } else if (type != "Fuse") {
      fail(ErrorCode::kModel, step.source(), ": the decoder \"", type,
           "\" is not supported, only byte-level and SentencePiece-style ones");
    }
  }

  Piece piece(const std::string& name) const {
    if (byte_level) return {from_byte_level(name), TokenKind::kText};
    return {space_mark || byte_fallback ? from_sentencepiece(name, byte_fallback) : name,
            TokenKind::kText};
  }
};

// ProtoFields iterates over the fields of one protocol buffer message. next() reads a field into
// `number`, and into `value` or `bytes`.
class ProtoFields {
 public:
  ProtoFields(std::string_view message, const std::filesystem::path& path)
      : rest_(message), path_(&path) {}

  bool next() {
    if (rest_.empty()) return false;
    const std::uint64_t tag = varint();
    number = tag >> 3;
    value = 0;
    bytes = {};
    const std::uint64_t wire_type = tag & 7;
    if (wire_type == 0) {
      value = varint();
    } else if (wire_type == 2) {
      bytes = take(varint());
    } else if (wire_type == 1 || wire_type == 5) {
      take(wire_type == 1 ? 8 : 4);
    } else {
      reject();
    }
    return true;
  }

  ProtoFields nested() const { return {bytes, *path_}; }

  [[noreturn]] void reject() const {
    fail(ErrorCode::kModel, path_->string(), " is not a SentencePiece model, or is damaged");
  }

  std::uint64_t number = 0;
  std::uint64_t value = 0;
  std::string_view bytes;

 private:
  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) reject();
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::uint64_t varint() {
    std::uint64_t result = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<unsigned char>(take(1)[0]);
      result |= std::uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return result;
    }
    reject();
  }

  std::string_view rest_;
  const std::filesystem::path* path_;
};

// These field numbers and enum values come from sentencepiece_model.proto.
constexpr int kModelPiece = 1, kModelNormalizer = 3;
constexpr int kPieceName = 1, kPieceType = 3;
constexpr int kNormalizerDummyPrefix = 3;
constexpr int kTypeUnknown = 2, kTypeControl = 3, kTypeByte = 6;

Piece read_proto_piece(ProtoFields fields) {
  std::string_view name;
  std::uint64_t type = 0;
  while (fields.next()) {
    if (fields.number == kPieceName) name = fields.bytes;
    if (fields.number == kPieceType) type = fields.value;
  }
  if (type == kTypeUnknown || type == kTypeControl) return {std::string(name), TokenKind::kSpecial};
  return {from_sentencepiece(name, type == kTypeByte), TokenKind::kText};
}

std::optional<std::string> from_base64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  std::size_t pending = 0;
  int bits = 0;
  for (const char digit : text.substr(0, text.find('='))) {
    const std::size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) return std::nullopt;
    pending = pending << 6 | value;
    bits += 6;
    if (bits >= 8) bytes += static_cast<char>(pending >> (bits -= 8));
  }
  return bytes;
}

}  // namespace

void set_piece(Vocabulary& vocabulary, Token token, Piece piece) {
  if (token < count_of(vocabulary.pieces)) vocabulary.pieces[token] = std::move(piece);
}

Piece added_piece(std::string content, bool special) {
  return {std::move(content), special ? TokenKind::kSpecial : TokenKind::kText};
}

void read_tokenizer_json(const std::filesystem::path& path, Vocabulary& vocabulary) {
  const Json json = read_json(path);
  const Fields tokenizer(json, path.string());
  Decoding decoding;
  decoding.add_step(tokenizer.object("decoder"));
  vocabulary.has_leading_space = decoding.leading_space;

  const Json* names = tokenizer.object("model").find("vocab");
  if (!names || !names->is_structured()) fail(ErrorCode::kModel, path.string(), " has no vocab");
  const std::string what = "a token id";
  Token next = 0;
  for (const auto& [key, entry] : names->items()) {
    // A BPE vocabulary maps names to ids. A Unigram vocabulary lists [name, score] pairs in id
    // order.
    if (names->is_object()) {
      set_piece(vocabulary, tokenizer.as_integer(entry, what, 0, kMaxVocabulary),
                decoding.piece(key));
    } else if (entry.is_array() && !entry.empty() && entry[0].is_string()) {
      set_piece(vocabulary, next++, decoding.piece(entry[0].get<std::string>()));
    } else {
      tokenizer.reject("an entry of vocab", "a name and a score", entry);
    }
  }
  for (const Json& entry : tokenizer.array("added_tokens")) {
    const Fields token(entry, path.string());
    set_piece(vocabulary, token.required(token.integer("id", 0, kMaxVocabulary), "id"),
              added_piece(token.required(token.text("content"), "content"),
                          token.flag("special").value_or(false)));
  }
}

void read_sentencepiece(const std::filesystem::path& path, Vocabulary& vocabulary) {
  const std::string contents = File(path).read_all(kMaxFileBytes);
  ProtoFields model(contents, path);
  vocabulary.has_leading_space = true;
  Token next = 0;
  while (model.next()) {
    if (model.number == kModelPiece)
      set_piece(vocabulary, next++, read_proto_piece(model.nested()));
    if (model.number != kModelNormalizer) continue;
    for (ProtoFields normalizer = model.nested(); normalizer.next();) {
      if (normalizer.number == kNormalizerDummyPrefix) {
        vocabulary.has_leading_space = normalizer.value != 0;
      }
    }
  }
  if (next == 0) model.reject();
}

// Each line has a token's bytes in base 64, and then its id.
void read_tiktoken(const std::filesystem::path& path, Vocabulary& vocabulary) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const std::string text = File(path).read_all(kMaxFileBytes);
  std::istringstream lines(
      text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
  std::string spelt;
  int count = 0;
  for (Token token = 0; lines >> spelt || count == 0; ++count) {
    const std::optional<std::string> bytes = from_base64(spelt);
    if (!bytes || !(lines >> token) || token < 0) {
      fail(ErrorCode::kModel, path.string(), " is not a tiktoken file, or is damaged at line ",
           count + 1);
    }
    set_piece(vocabulary, token, {*bytes, TokenKind::kText});
  }
}

}  // namespace reasoning_core
