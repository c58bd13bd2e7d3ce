#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "cache/transfer.h"

namespace reasoning_core {

// Gives the disk cache and the remote store a host address for each block of a batch. A block in
// host memory is read or written in place. A block in a GPU's memory is copied through a staging
// slot, which is a slot of host memory outside the pool. Each of the Mover's threads needs its own
// PageAccess, with its own staging slots.
class PageAccess {
 public:
  // The object uses one slot from `first_staging` on for each block that a batch has on the GPU.
  PageAccess(Backend& backend, Slot first_staging)
      : backend_(&backend), copier_(backend.new_copier()), first_staging_(first_staging) {}

  // Calls `use` once, with the host address of each transfer's block. Outgoing blocks are staged
  // before the call, and incoming blocks are copied to their slots after it.
  template <class Use>
  void with_pages(std::span<Transfer* const> batch, const Use& use) const {
    const bool outward = batch.front()->from != kNoSlot;
    std::vector<std::byte*> pages;
    std::vector<PageCopy> staged;
    for (const Transfer* transfer : batch) {
      const Slot slot = outward ? transfer->from : transfer->to;
      if (pages.emplace_back(backend_->host_address(slot))) continue;
      const Slot staging = first_staging_ + static_cast<Slot>(staged.size());
      staged.push_back({outward ? slot : staging, outward ? staging : slot, kPageTokens});
      pages.back() = backend_->host_address(staging);
    }
    if (outward && !staged.empty()) copier_->copy(staged);
    use(std::span<std::byte* const>(pages));
    if (!outward && !staged.empty()) copier_->copy(staged);
  }

 private:
  Backend* backend_;
  std::shared_ptr<PageCopier> copier_;
  Slot first_staging_;
};

}  // namespace reasoning_core
