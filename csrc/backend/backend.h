// The boundary between the scheduler, which never sees a tensor, and the code that runs a model.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <memory>
#include <span>
#include <string>

#include "backend/step.h"
#include "model/costs.h"
#include "model/weights.h"

namespace reasoning_core {

// A page's size is a multiple of this, so that the disk can read and write it in place.
constexpr std::size_t kPageAlignment = 4096;

// One step of a draft model has at most this many rows.
constexpr int kMostDraftRows = 4096;

// The disk and the network cannot reach a GPU's memory, so pages pass through staging slots on the
// host. This returns how many pages the disk's threads work on at once, together. Each of a remote
// store's threads works on as many.
constexpr int staging_pages(std::size_t page_bytes) {
  return static_cast<int>(std::clamp<std::size_t>((std::size_t{32} << 20) / page_bytes, 4, 64));
}
// Half of a remote store's threads fetch and half publish. So while one thread checks sums or
// copies, another can use the network.
constexpr int kRemoteThreads = 4;
// Returns the number of staging slots. The disk's are numbered before the remote store's.
constexpr int staging_slots(std::size_t page_bytes, bool has_disk, bool has_remote) {
  return staging_pages(page_bytes) * (has_remote ? 1 + kRemoteThreads : has_disk ? 1 : 0);
}

// Slots are numbered through the device's pool, then the host's pool, and then the staging slots,
// which a GPU has if there is a disk or a remote tier. A step can use a page in either pool, though
// it reads the host's slowly.
struct BackendInfo {
  std::string device;
  std::string arithmetic_id;
  int threads = 1;
  // This is the number of prompt tokens in a step that suits the device.
  int prefill_chunk = 128;
  // About this many rows take no longer than reading the weights does.
  int free_rows = 7;
  // In a mixture, these say how much more a step reads as its rows wake more experts.
  ModelCosts costs{};
  int pool_pages = 0;
  int host_pages = 0;
  std::size_t page_bytes = 0;
  std::size_t weight_bytes = 0;
  PartSizes parts{};
  // The device refuses a matrix with a weight of a larger size.
  float largest_weight = std::numeric_limits<float>::max();
};

// Copies whole pages between a device and the host, while steps run. One thread uses a copier.
class PageCopier {
 public:
  virtual ~PageCopier() = default;
  // Returns when the copies are done.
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
  // Waits for the step. The caller may use and change the result until the next launch.
  virtual StepResult& wait() = 0;
  // Any thread may call this at shutdown. This step and later ones may then throw, not finish.
  virtual void abandon() {}

  // Any thread may call the next four while no step runs. They do nothing in a backend that only
  // simulates a model. The new weights must be for the same ModelSpec, but may have other types.
  //
  // This throws kCapacity unless the new weights fit, once the old ones have gone.
  virtual void check_room(const Weights& /*weights*/, Precision /*precision*/) const {}
  // If this throws, the backend has no weights until a later call succeeds.
  virtual void replace_weights(const Weights& /*weights*/, Precision /*precision*/) {}
  // This frees the device's pool, of which no transfer may be using a slot. It moves the weights to
  // the host, or frees them. wake() takes the memory back, and can be tried again if it throws.
  virtual void sleep(bool /*keep_weights*/) {}
  virtual void wake() {}

  // Returns null for a slot on a GPU. Any thread may call this.
  virtual std::byte* host_address(Slot /*slot*/) const { return nullptr; }
  // Returns null if all slots have an address on the host, and there is no host pool to move pages
  // to.
  virtual std::unique_ptr<PageCopier> new_copier() const { return nullptr; }
};

}  // namespace reasoning_core
