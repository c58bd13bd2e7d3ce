#include "decode/probe_answer.h"

#include <utility>

#include "base/hash.h"
#include "decode/text_decoder.h"

namespace reasoning_core {

bool ProbeAnswer::add(std::string_view bytes) {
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
