#pragma once

#include <array>
#include <vector>

#include "cache/page.h"

namespace reasoning_core {

// Pages from the oldest to the newest, through one of their links.
class BlockList {
 public:
  explicit BlockList(BlockLink Block::* link = &Block::by_use) : link_(link) {}

  Block* oldest() const { return oldest_; }
  Block* newest() const { return newest_; }
  int size() const { return size_; }
  void push(Block* block, bool as_oldest = false);
  void remove(Block* block);

 private:
  BlockLink Block::* link_;
  Block* oldest_ = nullptr;
  Block* newest_ = nullptr;
  int size_ = 0;
};

// Why a page has its slot, in the order in which slots are taken away. Pinned ones never are.
enum class Claim : std::uint8_t { kCached, kIdle, kUserPinned, kPinned };

// The slots of one kind of memory.
class SlotRange {
 public:
  SlotRange(Slot first, int capacity) : first_(first), capacity_(capacity) {}

  int capacity() const { return capacity_; }
  int free() const { return capacity_ - touched_ + static_cast<int>(returned_.size()); }
  int live() const;
  const BlockList& blocks(Claim claim) const { return blocks_[static_cast<int>(claim)]; }
  // The unpinned pages in the order of eviction. Each gives null at the end.
  Block* first_victim() const { return victim_from(0); }
  Block* victim_after(const Block* block) const;

  // There must be a free one.
  Slot take();

 private:
  friend class PagePool;
  Block* victim_from(std::ptrdiff_t claim) const;

  Slot first_;
  int capacity_;
  int touched_ = 0;                  // The slots beyond have never been used, and cost no memory.
  std::vector<Slot> returned_;       // So these are used first.
  std::array<BlockList, 4> blocks_;  // [Claim]
};

// The device's slots and then the host's. A backend can use a page in either.
class PagePool {
 public:
  PagePool(int device_pages, int host_pages)
      : device(0, device_pages), host(device_pages, host_pages) {}
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;

  int capacity() const { return device.capacity() + host.capacity(); }
  int live() const { return device.live() + host.live(); }
  int cached() const {
    return device.blocks(Claim::kCached).size() + host.blocks(Claim::kCached).size();
  }
  bool on_host(Slot slot) const { return slot >= device.capacity(); }

  // Puts the page in a slot that was taken for it. Its old one is the caller's.
  void place(Block* block, Slot slot);
  void give_back(Slot slot) { range_of(slot).returned_.push_back(slot); }
  // The page keeps its tokens and loses its KV. A transfer of it keeps the slot until it ends.
  void take_slot(Block* block);
  // Files the page as just used. Call it when its holds, user_pins or pins reach or leave zero.
  void refile(Block* block, bool as_oldest = false);

  SlotRange device, host;
  BlockList unsaved{
      &Block::unsaved};  // Full pages, until someone takes them to write them to disk.
  BlockList unpublished{&Block::unpublished};  // The same, for a remote store.
  std::vector<int> released_records;           // They no longer hold the only copy of a live page.

 private:
  SlotRange& range_of(Slot slot) { return on_host(slot) ? host : device; }
};

}  // namespace reasoning_core
