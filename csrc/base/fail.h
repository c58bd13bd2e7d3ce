// The core builds its error messages with concat(), and throws them with fail().
#pragma once

#include <sstream>
#include <string>

#include "reasoning_core/error.h"

namespace reasoning_core {

// Returns the parts joined into one string, each formatted by operator<<.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Throws an Error whose message is concat(parts...).
template <class... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, concat(parts...));
}

}  // namespace reasoning_core
