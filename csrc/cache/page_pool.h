// The page pool hands out the slots of the device's and the host's KV memory, and keeps the blocks
// that occupy them in the order of eviction. It only keeps accounts: Tiers decides what to evict,
// and the backend owns the bytes.
#pragma once

#include <array>
#include <vector>

#include "cache/page.h"

namespace reasoning_core {

// An intrusive list of blocks, from the oldest to the newest. Each list uses one of a block's
// BlockLink members, so a block can be in several lists at once.
class BlockList {
 public:
  explicit BlockList(BlockLink Block::* link = &Block::by_use) : link_(link) {}

  Block* oldest() const { return oldest_; }
  Block* newest() const { return newest_; }
  int size() const { return size_; }
  // Counts the blocks that are their pages' KV, and not of a part.
  int kv_blocks() const { return kv_blocks_; }
  void push(Block* block, bool as_oldest = false);
  void remove(Block* block);

 private:
  BlockLink Block::* link_;
  Block* oldest_ = nullptr;
  Block* newest_ = nullptr;
  int size_ = 0;
  int kv_blocks_ = 0;
};

// A block's eviction class says who needs its page. Slots are taken from the classes in this order,
// except that a pinned block is never evicted.
enum class EvictionClass : std::uint8_t {
  kCached,      // Nothing holds the page.
  kReplayable,  // It is a part of an idle node's checkpoint, which a short replay brings back.
  kIdle,        // The page is held, but no running run needs it.
  kUserPinned,  // The page is idle, and has a user pin.
  kPinned,      // A running run needs the page.
};

// A range of consecutive slots in one kind of memory: the device's or the host's.
class SlotRange {
 public:
  SlotRange(Slot first, int capacity) : first_(first), capacity_(capacity) {}

  int capacity() const { return capacity_; }
  int free() const { return capacity_ - ever_allocated_ + static_cast<int>(free_list_.size()); }
  // The first counts the KV blocks of held pages, and the parts that running runs need. The second
  // counts all other blocks, among them the checkpoints of idle nodes.
  int live() const;
  int cached() const;
  // Returns the blocks of one eviction class, with the least recently used as the oldest.
  const BlockList& blocks(EvictionClass eviction_class) const {
    return blocks_[static_cast<int>(eviction_class)];
  }
  // These two functions walk the unpinned blocks in the order of eviction. Each returns null when
  // no block is left.
  Block* first_victim() const { return victim_from(0); }
  Block* victim_after(const Block* block) const;

  // Returns a slot that nothing else uses. free() must be positive.
  Slot allocate();

 private:
  friend class PagePool;
  Block* victim_from(std::ptrdiff_t eviction_class) const;

  Slot first_;
  int capacity_;
  // This many slots have ever been allocated. The slots beyond them are untouched, and so cost no
  // physical memory.
  int ever_allocated_ = 0;
  // These slots were used and then freed. They are allocated before any untouched slot.
  std::vector<Slot> free_list_;
  std::array<BlockList, 5> blocks_;  // [EvictionClass]
};

// The pool numbers the device's slots first and the host's after them. A backend can use a block in
// either range, so a block's place changes only speed.
class PagePool {
 public:
  PagePool(int device_pages, int host_pages)
      : device(0, device_pages), host(device_pages, host_pages) {}
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;

  int capacity() const { return device.capacity() + host.capacity(); }
  int live() const { return device.live() + host.live(); }
  int cached() const { return device.cached() + host.cached(); }
  bool on_host(Slot slot) const { return slot >= device.capacity(); }

  // Puts the block in a slot that was allocated for it. The caller must free the block's old slot,
  // if it had one.
  void place(Block* block, Slot slot);
  void free_slot(Slot slot) { range_of(slot).free_list_.push_back(slot); }
  // Takes the block's slot away, so that its page keeps its tokens and loses its KV. If a transfer
  // is moving the block, the slot is freed only when that transfer ends.
  void drop_kv(Block* block);
  // Lists the block as the most recently used of its eviction class, or as the least recently used
  // with `as_oldest`. Call it whenever the page's holds, user_pins or pins reach or leave zero. It
  // also releases the block's disk record once that is no longer a held page's only copy.
  void update_lru(Block* block, bool as_oldest = false);
  // This does the same for all of a page's blocks.
  void update_lru(Page* page) {
    page->for_each_block([this](Block* block) { update_lru(block); });
  }
  void release_record(Block* block);
  // Queues a full block for the disk and the remote store.
  void queue_for_saving(Block* block);

  SlotRange device, host;
  // These full blocks wait for DiskTier to write them to disk.
  BlockList unsaved{&Block::unsaved};
  // These full blocks wait for RemoteTier to write them to the remote store.
  BlockList unpublished{&Block::unpublished};
  // These disk records no longer have the only copy of a held page's block. DiskTier collects them,
  // and may then overwrite them.
  std::vector<int> released_records;

 private:
  SlotRange& range_of(Slot slot) { return on_host(slot) ? host : device; }
};

}  // namespace reasoning_core
