#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <vector>

#include "reasoning_core/export.h"

namespace reasoning_core {

// A Notifier lets an event loop wait for many runs without a thread for each. The caller chooses a
// key for each wake-up and passes it to Run::notify(), and the engine posts that key when the run
// has made progress. The loop polls fd() and then calls take(). All methods may be called from any
// thread.
class RC_PUBLIC Notifier {
 public:
  Notifier();
  Notifier(const Notifier&) = delete;
  Notifier& operator=(const Notifier&) = delete;
  ~Notifier();

  // Returns a file descriptor that is readable while there are keys to take.
  int fd() const { return pipe_[0]; }
  void post(std::uint64_t key);
  // Removes and returns up to `most` of the posted keys, oldest first. It does not block.
  std::vector<std::uint64_t> take(std::size_t most = SIZE_MAX);

 private:
  // The pipe holds one byte while keys_ is not empty, and is empty otherwise.
  std::array<int, 2> pipe_{};
  std::mutex mutex_;
  std::vector<std::uint64_t> keys_;
};

}  // namespace reasoning_core
