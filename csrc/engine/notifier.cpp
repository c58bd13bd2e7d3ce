#include "reasoning_core/notifier.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <tuple>

#include "base/descriptor.h"
#include "base/fail.h"

namespace reasoning_core {

Notifier::Notifier() {
  if (::pipe(pipe_.data()) != 0) {
    fail(ErrorCode::kCapacity, "cannot open a pipe: ", error_text(errno));
  }
  for (const int end : pipe_) {
    ::fcntl(end, F_SETFD, FD_CLOEXEC);
    ::fcntl(end, F_SETFL, O_NONBLOCK);
  }
}

Notifier::~Notifier() {
  for (const int end : pipe_) ::close(end);
}

void Notifier::post(std::uint64_t key) {
  const std::scoped_lock lock(mutex_);
  if (keys_.empty()) std::ignore = ::write(pipe_[1], "", 1);
  keys_.push_back(key);
}

std::vector<std::uint64_t> Notifier::take(std::size_t most) {
  const std::scoped_lock lock(mutex_);
  const auto end = keys_.begin() + static_cast<std::ptrdiff_t>(std::min(most, keys_.size()));
  std::vector<std::uint64_t> taken(keys_.begin(), end);
  keys_.erase(keys_.begin(), end);
  char byte = 0;
  if (keys_.empty() && !taken.empty()) std::ignore = ::read(pipe_[0], &byte, 1);
  return taken;
}

}  // namespace reasoning_core
