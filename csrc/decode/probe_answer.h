#pragma once

#include <cstdint>
#include <string_view>

namespace reasoning_core {

// Reads what a probe decodes, up to the end of its first line or an unmatched "}". White space and
// a final full stop make no difference.
class ProbeAnswer {
 public:
  // True once the answer is whole.
  bool add(std::string_view bytes);
  // 0 for no answer.
  std::uint64_t hash() const { return hash_; }

 private:
  std::uint64_t hash_ = 0;
  int open_braces_ = 0;
  bool owes_full_stop_ = false;
};

}  // namespace reasoning_core
