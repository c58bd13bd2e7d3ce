#include "cache/page_pool.h"

#include <utility>

#include "cache/transfer.h"

namespace reasoning_core {
namespace {

Claim claim_of(const Block* block) {
  if (block->page->pins > 0) return Claim::kPinned;
  if (block->page->user_pins > 0) return Claim::kUserPinned;
  return block->page->holds > 0 ? Claim::kIdle : Claim::kCached;
}

}  // namespace

void BlockList::push(Block* block, bool as_oldest) {
  const BlockLink link =
      block->*link_ = {this, as_oldest ? nullptr : newest_, as_oldest ? oldest_ : nullptr};
  (link.older ? (link.older->*link_).newer : oldest_) = block;
  (link.newer ? (link.newer->*link_).older : newest_) = block;
  ++size_;
}

void BlockList::remove(Block* block) {
  const BlockLink link = std::exchange(block->*link_, {});
  (link.older ? (link.older->*link_).newer : oldest_) = link.newer;
  (link.newer ? (link.newer->*link_).older : newest_) = link.older;
  --size_;
}

int SlotRange::live() const {
  return blocks(Claim::kIdle).size() + blocks(Claim::kUserPinned).size() +
         blocks(Claim::kPinned).size();
}

Block* SlotRange::victim_from(std::ptrdiff_t claim) const {
  for (; claim < static_cast<int>(Claim::kPinned); ++claim) {
    if (blocks_[claim].oldest()) return blocks_[claim].oldest();
  }
  return nullptr;
}

Block* SlotRange::victim_after(const Block* block) const {
  const BlockLink& link = block->by_use;
  return link.newer ? link.newer : victim_from(link.list - blocks_.data() + 1);
}

Slot SlotRange::take() {
  if (returned_.empty()) return first_ + touched_++;
  const Slot slot = returned_.back();
  returned_.pop_back();
  return slot;
}

void PagePool::place(Block* block, Slot slot) {
  block->slot = slot;
  refile(block);
}

void PagePool::take_slot(Block* block) {
  if (block->transfer) {
    std::exchange(block->transfer, nullptr)->block = nullptr;
  } else if (block->slot != kNoSlot) {
    give_back(block->slot);
  }
  if (block->unsaved.list) unsaved.remove(block);
  if (block->unpublished.list) unpublished.remove(block);
  block->offered = kNeverOffered;
  block->remote = RemoteCopy::kUnknown;
  block->computed = 0;
  block->failed_saves = 0;
  block->page->path_ready = block->not_on_disk = false;
  place(block, kNoSlot);
}

void PagePool::refile(Block* block, bool as_oldest) {
  if (block->record != kNoRecord && (block->page->holds == 0 || block->slot != kNoSlot)) {
    released_records.push_back(std::exchange(block->record, kNoRecord));
  }
  if (block->by_use.list) block->by_use.list->remove(block);
  if (block->slot == kNoSlot) return;
  range_of(block->slot).blocks_[static_cast<int>(claim_of(block))].push(block, as_oldest);
}

}  // namespace reasoning_core
