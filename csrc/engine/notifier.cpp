#include "reasoning_core/notifier.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <tuple>
#include <utility>

#include "base/fail.h"

namespace reasoning_core {

Notifier::Notifier() {
  if (::pipe(pipe_.data()) != 0) {
    fail(ErrorCode::kCapacity, "cannot open a pipe: ", std::generic_category().message(errno));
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

std::vector<std::uint64_t> Notifier::take() {
  const std::scoped_lock lock(mutex_);
  char byte = 0;
  if (!keys_.empty()) std::ignore = ::read(pipe_[0], &byte, 1);
  return std::exchange(keys_, {});
}

}  // namespace reasoning_core
