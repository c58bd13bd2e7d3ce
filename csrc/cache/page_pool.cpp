#include "cache/page_pool.h"

#include <utility>

#include "cache/transfer.h"

namespace reasoning_core {
namespace {

// The checkpoints that were kept on a held path bound every replay there, and a run's anchor is
// about to be used. So those rank with KV, and outlast the checkpoints of idle nodes.
EvictionClass eviction_class_of(const Block* block) {
  if (block->is_pinned()) return EvictionClass::kPinned;
  const Part* part = block->part;
  const bool bounds_replays = part && part->kept && block->page->holds > 0;
  if (!block->is_held()) return bounds_replays ? EvictionClass::kIdle : EvictionClass::kCached;
  if (block->page->user_pins > 0) return EvictionClass::kUserPinned;
  const bool is_cheap = part && !bounds_replays && part->anchors == 0;
  return is_cheap ? EvictionClass::kReplayable : EvictionClass::kIdle;
}

}  // namespace

void BlockList::push(Block* block, bool as_oldest) {
  const BlockLink link =
      block->*link_ = {this, as_oldest ? nullptr : newest_, as_oldest ? oldest_ : nullptr};
  (link.older ? (link.older->*link_).newer : oldest_) = block;
  (link.newer ? (link.newer->*link_).older : newest_) = block;
  ++size_;
  kv_blocks_ += block->part ? 0 : 1;
}

void BlockList::remove(Block* block) {
  const BlockLink link = std::exchange(block->*link_, {});
  (link.older ? (link.older->*link_).newer : oldest_) = link.newer;
  (link.newer ? (link.newer->*link_).older : newest_) = link.older;
  --size_;
  kv_blocks_ -= block->part ? 0 : 1;
}

int SlotRange::live() const {
  return blocks(EvictionClass::kIdle).kv_blocks() + blocks(EvictionClass::kUserPinned).kv_blocks() +
         blocks(EvictionClass::kPinned).size();
}

int SlotRange::cached() const {
  int listed = 0;
  for (const BlockList& list : blocks_) listed += list.size();
  return listed - live();
}

Block* SlotRange::victim_from(std::ptrdiff_t eviction_class) const {
  for (; eviction_class < static_cast<int>(EvictionClass::kPinned); ++eviction_class) {
    if (blocks_[eviction_class].oldest()) return blocks_[eviction_class].oldest();
  }
  return nullptr;
}

Block* SlotRange::victim_after(const Block* block) const {
  const BlockLink& link = block->by_use;
  return link.newer ? link.newer : victim_from(link.list - blocks_.data() + 1);
}

Slot SlotRange::allocate() {
  if (free_list_.empty()) return first_ + ever_allocated_++;
  const Slot slot = free_list_.back();
  free_list_.pop_back();
  return slot;
}

void PagePool::place(Block* block, Slot slot) {
  block->slot = slot;
  update_lru(block);
}

void PagePool::drop_kv(Block* block) {
  if (block->transfer) {
    std::exchange(block->transfer, nullptr)->block = nullptr;
  } else if (block->slot != kNoSlot) {
    free_slot(block->slot);
  }
  if (block->unsaved.list) unsaved.remove(block);
  if (block->unpublished.list) unpublished.remove(block);
  block->offered = kNeverOffered;
  block->remote = RemoteCopy::kUnknown;
  block->computed = 0;
  block->failed_saves = 0;
  block->not_on_disk = false;
  if (!block->part) block->page->path_ready = false;
  place(block, kNoSlot);
}

void PagePool::release_record(Block* block) {
  if (block->record != kNoRecord)
    released_records.push_back(std::exchange(block->record, kNoRecord));
}

void PagePool::queue_for_saving(Block* block) {
  if (!block->unsaved.list) unsaved.push(block);
  if (!block->unpublished.list) unpublished.push(block);
}

void PagePool::update_lru(Block* block, bool as_oldest) {
  if (!block->is_held() || block->slot != kNoSlot) release_record(block);
  if (block->by_use.list) block->by_use.list->remove(block);
  if (block->slot == kNoSlot) return;
  range_of(block->slot).blocks_[static_cast<int>(eviction_class_of(block))].push(block, as_oldest);
}

}  // namespace reasoning_core
