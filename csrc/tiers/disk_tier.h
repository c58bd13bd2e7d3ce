#pragma once

#include <cstdint>

#include "cache/radix_tree.h"
#include "reasoning_core/results.h"
#include "tiers/page_keys.h"
#include "tiers/storage.h"

namespace reasoning_core {

// The disk's part of Tiers. It saves blocks to the disk cache and restores them, by giving
// transfers to the Mover. Blocks on disk are found by key (see PageKeys), so the radix tree need
// not remember a page that is only cached there. Without a disk cache, the capacity is 0 and
// nothing is saved.
class DiskTier {
 public:
  DiskTier(RadixTree& tree, Storage& storage)
      : tree_(&tree), storage_(&storage), keys_(tree, storage.identity) {}

  int capacity() const { return storage_->index.capacity(); }
  // Returns whether the disk has KV for a block that has no slot. That KV may be the block's own,
  // or a prefix that its page shares with a sibling.
  bool can_restore(Block* block);
  // Starts to read the block into a slot of the device, which must have a free one. It does nothing
  // if the disk no longer has the KV.
  void start_restore(Block* block);
  // Evicts the block and returns true, if the disk has all of its KV. For a held page, the record
  // is then held too, so that the only copy is not overwritten.
  bool evict_if_saved(Block* block);
  // Starts to write the block. Returns false if no record is available, or if the block's writes
  // have failed too often. The Mover must have room on Route::kToDisk.
  bool start_save(Block* block);
  // Queues the path's full blocks for write_behind() again, which marks their records as used.
  // Otherwise a prefix in steady use would become the oldest on disk, and be overwritten.
  void note_use(Cursor path);
  // Saves full blocks in the background, so that they can later be evicted without a wait, and so
  // that they outlive the process.
  void write_behind();
  // Applies the result of a disk transfer that has ended.
  void finish(const Transfer& transfer);

  // Releases the holds on the records in PagePool::released_records.
  void take_released_records();
  void report(Stats& stats) const;

 private:
  // A source is a record that has the KV of a page's first `positions` tokens.
  struct Source {
    int record = kNoRecord;
    int positions = 0;
  };

  int record_of(Block* block);
  Source source_of(Block* block);

  RadixTree* tree_;
  Storage* storage_;
  PageKeys keys_;
  // This many records are held because they have the only copy of a held page's block.
  int only_copies_ = 0;
  std::int64_t hits_ = 0, errors_ = 0, pages_written_ = 0;
};

}  // namespace reasoning_core
