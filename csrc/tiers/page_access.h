#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "cache/transfer.h"

namespace reasoning_core {

// For one thread. Stores read and write pages where they are, and only those in a GPU go through
// staging slots.
class PageAccess {
 public:
  PageAccess(Backend& backend, Slot first_staging)
      : backend_(&backend), copier_(backend.new_copier()), first_staging_(first_staging) {}

  // Calls `use` with each transfer's page, as memory of the host.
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
