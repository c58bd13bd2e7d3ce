#pragma once

#include <chrono>

namespace reasoning_core {

// Returns the time in seconds on a monotonic clock. Only the difference between two readings has a
// meaning.
inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace reasoning_core
