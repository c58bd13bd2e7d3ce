// Shared with the fuzzers, so it does without doctest.
#pragma once

#include <string>
#include <string_view>

#include "base/digest.h"

namespace reasoning_core::test {

// With a checksum at its end that fits, so that altered bytes reach the parser.
inline std::string sealed(std::string_view bytes) {
  const std::uint64_t sum = checksum(std::as_bytes(std::span(bytes)));
  return std::string(bytes) + std::string(reinterpret_cast<const char*>(&sum), sizeof sum);
}

}  // namespace reasoning_core::test
