#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "backend/step.h"

namespace reasoning_core {

// A page's size is a multiple of this, so that the disk can read and write it in place.
constexpr std::size_t kPageAlignment = 4096;

// In one step of a draft model.
constexpr int kMostDraftRows = 4096;

// How many pages the disk's threads work on at once, and each of a remote store's.
constexpr int staging_pages(std::size_t page_bytes) {
  return static_cast<int>(std::clamp<std::size_t>((std::size_t{32} << 20) / page_bytes, 4, 64));
}
// Half of them fetch and half publish. While one checks sums or copies, another uses the network.
constexpr int kRemoteThreads = 4;
// The disk's come first.
constexpr int staging_slots(std::size_t page_bytes, bool has_disk, bool has_remote) {
  return staging_pages(page_bytes) * (has_remote ? 1 + kRemoteThreads : has_disk ? 1 : 0);
}

// Slots are numbered through the device's pool, then the host's, then the staging ones. A GPU has
// the last if it has a disk or a remote tier. Steps can use a page in either pool, though on the
// host slowly.
struct BackendInfo {
  std::string device;
  std::string arithmetic_id;
  int threads = 1;
  int prefill_chunk = 128;  // What suits it.
  int free_rows = 7;        // About how many rows take no longer than reading the weights does.
  int pool_pages = 0;
  int host_pages = 0;
  std::size_t page_bytes = 0;
  std::size_t weight_bytes = 0;
};

// Copies whole pages between a device and the host, beside the steps. For one thread.
class PageCopier {
 public:
  virtual ~PageCopier() = default;
  // Returns when they are done.
  virtual void copy(std::span<const PageCopy> copies) = 0;
};

// A loaded model and its pool of KV pages.
//
// The contract is exactness: a row's results depend on the tokens along its path, and not on the
// other rows, the threads, the slots, or which step wrote the KV that it reads.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual BackendInfo info() const = 0;
  // Starts a step, and may return before it is done. `step` must not change until wait() returns.
  virtual void launch(const Step& step) = 0;
  // The result is the caller's until the next launch.
  virtual StepResult& wait() = 0;
  // From any thread, at shutdown: this step and later ones may throw instead of finishing.
  virtual void abandon() {}

  // Null for a slot on a GPU. From any thread.
  virtual std::byte* host_address(Slot /*slot*/) const { return nullptr; }
  // Null if all slots have an address on the host, and there is no host pool to move pages to.
  virtual std::unique_ptr<PageCopier> new_copier() const { return nullptr; }
};

}  // namespace reasoning_core
