#pragma once

#include <cstdint>
#include <string_view>

namespace reasoning_core {

// A probe is a detour in which the AnswerProbe governor asks the model for its answer so far. A
// ProbeAnswer hashes the text that a probe decodes, so that successive answers can be compared. The
// answer ends with its first line, or at an unmatched "}". White space and a final full stop do not
// affect the hash.
class ProbeAnswer {
 public:
  // Adds the next token, and returns true once the answer is complete.
  bool add(std::string_view bytes, float logprob);
  // Returns the answer's hash. That is 0 if the answer is empty, or if the model gave it a
  // probability below `certainty`.
  std::uint64_t hash(double certainty) const;

 private:
  bool add_text(std::string_view bytes);

  std::uint64_t hash_ = 0;
  double logprob_ = 0;
  int open_braces_ = 0;
  // This is true if the last character was a full stop, which is hashed only if more text follows.
  bool has_pending_full_stop_ = false;
};

}  // namespace reasoning_core
