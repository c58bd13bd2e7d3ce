#pragma once

#include <string>
#include <string_view>

namespace reasoning_core {

// A Utf8Stream turns a stream of bytes, such as those of consecutive tokens, into valid UTF-8. Each
// invalid sequence becomes one U+FFFD, as with Python's errors="replace". The result does not
// depend on how the stream was split between calls.
class Utf8Stream {
 public:
  // Appends the characters that `bytes` completes to `out`, and holds back an incomplete last
  // character.
  void push(std::string_view bytes, std::string& out);
  // Appends U+FFFD to `out` in place of an incomplete character that was held back, if there is
  // one.
  void flush(std::string& out);

 private:
  std::string partial_;
};

// Removes the first character of `text` and returns its code point. `text` must be valid UTF-8 and
// not empty.
char32_t pop_code_point(std::string_view& text);

}  // namespace reasoning_core
