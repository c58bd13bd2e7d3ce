#include "tiers/disk_tier.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

// This many writes keep the disk busy, yet a write that a step needs does not queue for long.
constexpr int kBackgroundWrites = 64;
constexpr int kSaveAttempts = 2;

}  // namespace

int DiskTier::record_of(Block* block) {
  if (block->record != kNoRecord || capacity() == 0 || block->not_on_disk) return block->record;
  const int record = storage_->index.find(keys_.of(block, block->page->count));
  block->not_on_disk = record == kNoRecord;
  return record;
}

// A page that forked from a sibling starts from the sibling's KV, even when that KV is on disk.
DiskTier::Source DiskTier::source_of(Block* block) {
  const Page* page = block->page;
  const auto stored = [&](int record) {
    return record == kNoRecord ? 0 : storage_->index.entry(record).positions;
  };
  // The block's own record may be empty, if a read for a sibling found it damaged.
  if (const int record = record_of(block); stored(record) > 0) return {record, stored(record)};
  if (only_copies_ == 0 || block->part) return {};
  const RadixTree::Donor donor = RadixTree::find_donor(
      page, page->count, [&](const Page* sibling) { return stored(sibling->kv.record); });
  if (!donor.page || donor.positions <= RadixTree::find_donor(page, page->count).positions)
    return {};
  return {donor.page->kv.record, donor.positions};
}

bool DiskTier::can_restore(Block* block) { return source_of(block).record != kNoRecord; }

void DiskTier::start_restore(Block* block) {
  const auto [record, positions] = source_of(block);
  if (record == kNoRecord) return;
  DiskIndex& index = storage_->index;
  index.hold(record);
  PagePool& pool = tree_->pool();
  pool.place(block, pool.device.allocate());
  block->computed = positions;
  block->ever_computed = std::max(block->ever_computed, block->computed);
  block->transfer = storage_->mover.add({.route = Route::kFromDisk,
                                         .block = block,
                                         .to = block->slot,
                                         .record = record,
                                         .entry = index.entry(record)});
}

bool DiskTier::evict_if_saved(Block* block) {
  const int record =
      capacity() == 0 ? kNoRecord : storage_->index.find(keys_.of(block, block->computed));
  if (record == kNoRecord) return false;
  const bool live = block->is_held();
  tree_->evict(block);
  storage_->index.hold(record);
  if (live) {
    block->record = record;
    ++only_copies_;
  } else {
    storage_->index.release(record);
  }
  return true;
}

bool DiskTier::start_save(Block* block) {
  const int record = block->failed_saves >= kSaveAttempts ? kNoRecord : storage_->index.reserve();
  if (record == kNoRecord) return false;
  if (block->unsaved.list) tree_->pool().unsaved.remove(block);
  const DiskEntry entry{keys_.of(block, block->computed), 0, storage_->index.next_use(),
                        block->computed};
  block->transfer = storage_->mover.add({.route = Route::kToDisk,
                                         .block = block,
                                         .from = block->slot,
                                         .record = record,
                                         .entry = entry});
  return true;
}

void DiskTier::note_use(Cursor path) {
  if (capacity() == 0) return;
  for (Page* page = path.page; !page->is_root() && !page->kv.unsaved.list; page = page->parent) {
    page->for_each_block([this](Block* block) {
      if (is_worth_storing(*block) && !block->unsaved.list) tree_->pool().unsaved.push(block);
    });
  }
}

void DiskTier::write_behind() {
  if (capacity() == 0) return;
  const Mover& mover = storage_->mover;
  BlockList& unsaved = tree_->pool().unsaved;
  Block* block = unsaved.oldest();
  while (block && mover.pending(Route::kToDisk) < kBackgroundWrites &&
         mover.room(Route::kToDisk) > 0) {
    Block* const next = block->unsaved.newer;
    if (!block->transfer) {
      const int record = storage_->index.find(keys_.of(block, kPageTokens));
      if (record != kNoRecord) storage_->index.touch(record);
      if (record != kNoRecord || block->failed_saves >= kSaveAttempts) {
        unsaved.remove(block);
      } else if (!start_save(block)) {
        return;
      }
    }
    block = next;
  }
}

void DiskTier::finish(const Transfer& transfer) {
  DiskIndex& index = storage_->index;
  const bool write = transfer.route == Route::kToDisk;
  if (!transfer.succeeded) {
    ++errors_;
    index.forget(transfer.record);
    if (write) index.avoid_growing();
    if (transfer.block && write) ++transfer.block->failed_saves;
    if (transfer.block && !write) tree_->evict(transfer.block);
  } else if (write) {
    ++pages_written_;
    index.fill(transfer.record, transfer.entry);
  } else {
    ++hits_;
  }
  index.release(transfer.record);
  if (!transfer.block) tree_->pool().free_slot(write ? transfer.from : transfer.to);
}

void DiskTier::take_released_records() {
  std::vector<int>& released = tree_->pool().released_records;
  for (const int record : released) storage_->index.release(record);
  only_copies_ -= count_of(released);
  released.clear();
}

void DiskTier::report(Stats& stats) const {
  const int live = only_copies_ - count_of(tree_->pool().released_records);
  const int stored = storage_->index.size();
  stats.pages_live += live;
  stats.pages_cached += stored - live;
  stats.pages_free += capacity() - stored;
  stats.disk_bytes = stored * stats.page_bytes;
  stats.disk_hits = hits_;
  stats.disk_errors = errors_;
  stats.disk_bytes_written = pages_written_ * stats.page_bytes;
}

}  // namespace reasoning_core
