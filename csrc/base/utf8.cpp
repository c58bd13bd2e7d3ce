#include "base/utf8.h"

namespace reasoning_core {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

// Returns the length in bytes of a character that starts with `lead`, or 0 if none can start with
// it.
std::size_t sequence_length(unsigned char lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xC2) return 0;
  if (lead < 0xE0) return 2;
  if (lead < 0xF0) return 3;
  return lead < 0xF5 ? 4 : 0;
}

bool continues(std::string_view partial, unsigned char byte) {
  if (byte < 0x80 || byte > 0xBF) return false;
  if (partial.size() > 1) return true;
  // The second byte rules out overlong forms, surrogates and values above U+10FFFF.
  switch (static_cast<unsigned char>(partial[0])) {
    case 0xE0:
      return byte >= 0xA0;
    case 0xED:
      return byte < 0xA0;
    case 0xF0:
      return byte >= 0x90;
    case 0xF4:
      return byte < 0x90;
    default:
      return true;
  }
}

}  // namespace

void Utf8Stream::push(std::string_view bytes, std::string& out) {
  for (const char byte : bytes) {
    if (!partial_.empty() && !continues(partial_, byte)) flush(out);
    partial_ += byte;
    const std::size_t length = sequence_length(partial_[0]);
    if (length == 0) {
      flush(out);
    } else if (partial_.size() == length) {
      out += partial_;
      partial_.clear();
    }
  }
}

void Utf8Stream::flush(std::string& out) {
  if (!partial_.empty()) out += kReplacement;
  partial_.clear();
}

char32_t pop_code_point(std::string_view& text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const std::size_t length = sequence_length(lead);
  char32_t value = length == 1 ? lead : lead & (0x7FU >> length);
  for (std::size_t i = 1; i < length; ++i) value = (value << 6) | (text[i] & 0x3FU);
  text.remove_prefix(length);
  return value;
}

}  // namespace reasoning_core
