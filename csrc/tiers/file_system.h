#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include "base/descriptor.h"
#include "base/memory.h"

namespace reasoning_core {

struct Io {
  int fd;
  bool write;
  std::span<std::byte> bytes;
  std::uint64_t offset;
  int error = 0;  // Out: an errno. A file that ends too soon gives ENODATA.
};

// Work for the thread while the disk is busy. It must not throw.
using Meanwhile = std::function<void()>;

// With pread or pwrite.
void carry_out(Io& io);

// An io_uring, for one thread.
class Ring {
 public:
  static constexpr unsigned kEntries = 32;

  // Null, with errno set, where the kernel or the container refuses.
  static std::unique_ptr<Ring> create();
  // At most kEntries, in one submission. Whatever the ring does not finish is done the plain way.
  void run(std::span<Io> batch, const Meanwhile& meanwhile);

 private:
  using Mapped = std::unique_ptr<std::byte, Unmap>;

  Ring() = default;
  Mapped map(std::size_t bytes, std::uint64_t offset) const;
  unsigned submit(std::span<Io> batch);

  Descriptor fd_;
  Mapped queues_{nullptr, {0}};
  Mapped requests_{nullptr, {0}};
  // Offsets in queues_.
  unsigned request_tail_ = 0, request_order_ = 0, result_head_ = 0, result_tail_ = 0, results_ = 0;
  bool broken_ = false;
};

// What the disk cache asks of the kernel. Tests override it to inject faults.
class FileSystem {
 public:
  virtual ~FileSystem() = default;
  // A new file is private to the user. A failure leaves errno set.
  virtual Descriptor open(const std::filesystem::path& path, int flags);
  virtual std::unique_ptr<Ring> new_ring() { return Ring::create(); }
  // From many threads. `ring` may be null.
  virtual void run(Ring* ring, std::span<Io> batch, const Meanwhile& meanwhile);
};

}  // namespace reasoning_core
