// The disk cache's interface to the kernel: batches of reads and writes, through io_uring where it
// is available and through pread and pwrite elsewhere.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include "base/descriptor.h"
#include "base/memory.h"

namespace reasoning_core {

// One read or write of all of `bytes`, at `offset` in a file.
struct Io {
  int fd;
  bool write;
  std::span<std::byte> bytes;
  std::uint64_t offset;
  // The result is 0 or an errno. A file that ends too soon results in ENODATA.
  int error = 0;
};

// The calling thread runs this function once after it submits a batch, so that work such as
// checksums overlaps the I/O. The function may be empty, and must not throw.
using OverlappedWork = std::function<void()>;

// Does the I/O with blocking calls of pread or pwrite.
void run_blocking(Io& io);

// An io_uring. Only one thread may use it.
class Ring {
 public:
  static constexpr unsigned kEntries = 32;

  // Returns null and sets errno if the kernel or the container refuses io_uring.
  static std::unique_ptr<Ring> create();
  // Submits up to kEntries operations at once, and waits for them. Any that the ring does not
  // complete in full is done again by run_blocking().
  void run(std::span<Io> batch, const OverlappedWork& meanwhile);

 private:
  using Mapped = std::unique_ptr<std::byte, Unmap>;

  Ring() = default;
  Mapped map(std::size_t bytes, std::uint64_t offset) const;
  // Returns how many of the operations the kernel accepted.
  unsigned submit(std::span<Io> batch);

  Descriptor fd_;
  // This mapping has both the submission queue (SQ) and the completion queue (CQ).
  Mapped queues_{nullptr, {0}};
  Mapped sqes_{nullptr, {0}};
  // These are byte offsets into queues_, and are named as in io_uring_params.
  unsigned sq_tail_ = 0, sq_array_ = 0, cq_head_ = 0, cq_tail_ = 0, cqes_ = 0;
  // This is set once the kernel has refused part of a batch. The ring is then not used again.
  bool broken_ = false;
};

// The system calls that the disk cache makes. Tests override them to inject faults.
class FileSystem {
 public:
  virtual ~FileSystem() = default;
  // A file that this creates is private to the user. A failure returns an invalid descriptor and
  // leaves errno set.
  virtual Descriptor open(const std::filesystem::path& path, int flags);
  virtual std::unique_ptr<Ring> new_ring() { return Ring::create(); }
  // Carries out the batch through `ring`, or with blocking calls if `ring` is null. Many threads
  // may call it at once.
  virtual void run(Ring* ring, std::span<Io> batch, const OverlappedWork& meanwhile);
};

}  // namespace reasoning_core
