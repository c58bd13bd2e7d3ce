#pragma once

#include <cstdint>

#include "cache/radix_tree.h"
#include "reasoning_core/results.h"
#include "tiers/page_keys.h"
#include "tiers/storage.h"

namespace reasoning_core {

// The radix tree's pages on disk. They are found by key, so the tree need not remember cached ones.
class DiskTier {
 public:
  DiskTier(RadixTree& tree, Storage& storage)
      : tree_(&tree), storage_(&storage), keys_(tree, storage.identity) {}

  int capacity() const { return storage_->index.capacity(); }
  // For a page without a slot.
  bool can_restore(Block* block);
  // Into a free slot of the device. The page may turn out to be gone.
  void start_restore(Block* block);
  // Frees the page's slot if the disk has all that is in it.
  bool evict_if_saved(Block* block);
  // False if the disk has no place for it. The mover must have room.
  bool start_save(Block* block);
  // Has the path's pages looked at again, so that a prefix in steady use is not the oldest on disk.
  void note_use(Cursor path);
  // Saves full pages in the background, so that they can go at once and outlive the process.
  void write_behind();
  void finish(const Transfer& transfer);

  void take_released_records();
  void report(Stats& stats) const;

 private:
  // A record that has the KV of a page's first `positions` tokens.
  struct Source {
    int record = kNoRecord;
    int positions = 0;
  };

  int record_of(Block* block);
  Source source_of(Block* block);

  RadixTree* tree_;
  Storage* storage_;
  PageKeys keys_;
  int only_copies_ = 0;  // Records that a page holds.
  std::int64_t hits_ = 0, errors_ = 0, pages_written_ = 0;
};

}  // namespace reasoning_core
