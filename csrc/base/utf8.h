#pragma once

#include <string>
#include <string_view>

namespace reasoning_core {

// Turns a stream of bytes into valid UTF-8. Each broken sequence becomes one U+FFFD, as in
// Python's errors="replace", wherever the stream was split.
class Utf8Stream {
 public:
  void push(std::string_view bytes, std::string& out);
  // Gives up on a character that is still incomplete.
  void flush(std::string& out);

 private:
  std::string partial_;
};

// Removes the first character of `text`, which must be valid UTF-8 and not empty.
char32_t pop_code_point(std::string_view& text);

}  // namespace reasoning_core
