#include "tiers/disk_tier.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

// Enough to keep the disk busy, and few enough that a write which a step needs is soon reached.
constexpr int kBackgroundWrites = 64;
constexpr int kSaveAttempts = 2;

}  // namespace

int DiskTier::record_of(Page* page) {
  if (page->record != kNoRecord || capacity() == 0 || page->not_on_disk) return page->record;
  const int record = storage_->index.find(keys_.of(page, page->count));
  page->not_on_disk = record == kNoRecord;
  return record;
}

// A fork starts from its sibling's KV, wherever that is.
DiskTier::Source DiskTier::source_of(Page* page) {
  const auto stored = [&](int record) {
    return record == kNoRecord ? 0 : storage_->index.entry(record).positions;
  };
  // A record that a page holds may have been found damaged by a sibling's read.
  if (const int record = record_of(page); stored(record) > 0) return {record, stored(record)};
  if (only_copies_ == 0) return {};
  const RadixTree::Donor donor = RadixTree::find_donor(
      page, page->count, [&](const Page* sibling) { return stored(sibling->record); });
  if (!donor.page || donor.positions <= RadixTree::find_donor(page, page->count).positions)
    return {};
  return {donor.page->record, donor.positions};
}

bool DiskTier::can_restore(Page* page) { return source_of(page).record != kNoRecord; }

void DiskTier::start_restore(Page* page) {
  const auto [record, positions] = source_of(page);
  if (record == kNoRecord) return;
  DiskIndex& index = storage_->index;
  index.hold(record);
  PagePool& pool = tree_->pool();
  pool.place(page, pool.device.take());
  page->computed = positions;
  page->ever_computed = std::max(page->ever_computed, page->computed);
  page->transfer = storage_->mover.add({.route = Route::kFromDisk,
                                        .page = page,
                                        .to = page->slot,
                                        .record = record,
                                        .entry = index.entry(record)});
}

bool DiskTier::evict_if_saved(Page* page) {
  const int record =
      capacity() == 0 ? kNoRecord : storage_->index.find(keys_.of(page, page->computed));
  if (record == kNoRecord) return false;
  const bool live = page->holds > 0;
  tree_->evict(page);
  storage_->index.hold(record);
  if (live) {
    page->record = record;
    ++only_copies_;
  } else {
    storage_->index.release(record);
  }
  return true;
}

bool DiskTier::start_save(Page* page) {
  const int record = page->failed_saves >= kSaveAttempts ? kNoRecord : storage_->index.reserve();
  if (record == kNoRecord) return false;
  if (page->unsaved.list) tree_->pool().unsaved.remove(page);
  const DiskEntry entry{keys_.of(page, page->computed), 0, storage_->index.next_use(),
                        page->computed};
  page->transfer = storage_->mover.add({.route = Route::kToDisk,
                                        .page = page,
                                        .from = page->slot,
                                        .record = record,
                                        .entry = entry});
  return true;
}

void DiskTier::note_use(Cursor path) {
  if (capacity() == 0) return;
  for (Page* page = path.page; !page->is_root() && !page->unsaved.list; page = page->parent) {
    if (page->computed == kPageTokens) tree_->pool().unsaved.push(page);
  }
}

void DiskTier::write_behind() {
  if (capacity() == 0) return;
  const Mover& mover = storage_->mover;
  PageList& unsaved = tree_->pool().unsaved;
  Page* page = unsaved.oldest();
  while (page && mover.pending(Route::kToDisk) < kBackgroundWrites &&
         mover.room(Route::kToDisk) > 0) {
    Page* const next = page->unsaved.newer;
    if (!page->transfer) {
      const int record = storage_->index.find(keys_.of(page, kPageTokens));
      if (record != kNoRecord) storage_->index.touch(record);
      if (record != kNoRecord || page->failed_saves >= kSaveAttempts) {
        unsaved.remove(page);
      } else if (!start_save(page)) {
        return;
      }
    }
    page = next;
  }
}

void DiskTier::finish(const Transfer& transfer) {
  DiskIndex& index = storage_->index;
  const bool write = transfer.route == Route::kToDisk;
  if (!transfer.succeeded) {
    ++errors_;
    index.forget(transfer.record);
    if (write) index.avoid_growing();
    if (transfer.page && write) ++transfer.page->failed_saves;
    if (transfer.page && !write) tree_->evict(transfer.page);
  } else if (write) {
    ++pages_written_;
    index.fill(transfer.record, transfer.entry);
  } else {
    ++hits_;
  }
  index.release(transfer.record);
  if (!transfer.page) tree_->pool().give_back(write ? transfer.from : transfer.to);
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
