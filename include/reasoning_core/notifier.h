#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <vector>

namespace reasoning_core {

// Carries wake-ups into an event loop: fd() is readable while there are keys to take.
class Notifier {
 public:
  Notifier();
  Notifier(const Notifier&) = delete;
  Notifier& operator=(const Notifier&) = delete;
  ~Notifier();

  int fd() const { return pipe_[0]; }
  void post(std::uint64_t key);
  std::vector<std::uint64_t> take();

 private:
  std::array<int, 2> pipe_{};  // Holds one byte exactly when keys_ is not empty.
  std::mutex mutex_;
  std::vector<std::uint64_t> keys_;
};

}  // namespace reasoning_core
