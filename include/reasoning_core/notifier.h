#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <vector>

#include "reasoning_core/export.h"

namespace reasoning_core {

// Carries wake-ups into an event loop: fd() is readable while there are keys to take.
class RC_PUBLIC Notifier {
 public:
  Notifier();
  Notifier(const Notifier&) = delete;
  Notifier& operator=(const Notifier&) = delete;
  ~Notifier();

  int fd() const { return pipe_[0]; }
  void post(std::uint64_t key);
  // The oldest first.
  std::vector<std::uint64_t> take(std::size_t most = SIZE_MAX);

 private:
  std::array<int, 2> pipe_{};  // Holds one byte exactly when keys_ is not empty.
  std::mutex mutex_;
  std::vector<std::uint64_t> keys_;
};

}  // namespace reasoning_core
