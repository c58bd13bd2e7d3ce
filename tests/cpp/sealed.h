// The fuzzers include this header too, so it must not depend on doctest.
#pragma once

#include <string>
#include <string_view>

#include "base/digest.h"

namespace reasoning_core::test {

// Returns `bytes` followed by their checksum, so that a file which a test has altered passes the
// checksum test and reaches the parser.
inline std::string sealed(std::string_view bytes) {
  const std::uint64_t sum = checksum(std::as_bytes(std::span(bytes)));
  return std::string(bytes) + std::string(reinterpret_cast<const char*>(&sum), sizeof sum);
}

}  // namespace reasoning_core::test
