#pragma once

#include <chrono>

namespace reasoning_core {

// It never goes back. Only differences mean anything.
inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace reasoning_core
