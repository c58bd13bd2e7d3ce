#include "decode/probe_answer.h"

#include <cmath>
#include <utility>

#include "base/hash.h"
#include "decode/text_decoder.h"

namespace reasoning_core {

// There are several tokens that end an answer, such as "}" and "}.", and a doubt between them is no
// doubt about the answer. So the last token's probability counts only if it is the whole answer.
bool ProbeAnswer::add(std::string_view bytes, float logprob) {
  const bool had_begun = hash_ != 0;
  const bool is_complete = add_text(bytes);
  if (!is_complete || !had_begun) logprob_ += logprob;
  return is_complete;
}

std::uint64_t ProbeAnswer::hash(double certainty) const {
  return std::exp(logprob_) >= certainty ? hash_ : 0;
}

bool ProbeAnswer::add_text(std::string_view bytes) {
  for (const char byte : bytes) {
    if (byte == '{') ++open_braces_;
    if ((byte == '}' && --open_braces_ < 0) || (byte == '\n' && hash_ != 0)) return true;
    if (kWhiteSpace.find(byte) != std::string_view::npos) continue;
    if (std::exchange(has_pending_full_stop_, byte == '.')) hash_ = hash_step(hash_, '.');
    if (byte != '.') hash_ = hash_step(hash_, static_cast<unsigned char>(byte));
  }
  return false;
}

}  // namespace reasoning_core
