#pragma once

#include <unistd.h>

#include <string>
#include <system_error>
#include <utility>

namespace reasoning_core {

// A Descriptor owns a file descriptor and closes it on destruction. It may also hold the -1 that a
// failed system call returns, in which case it converts to false.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) ::close(fd_);
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

// Returns the message for an errno value.
inline std::string error_text(int error) { return std::generic_category().message(error); }

}  // namespace reasoning_core
