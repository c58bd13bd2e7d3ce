#include "tiers/disk_index.h"

#include <algorithm>
#include <numeric>

#include "base/numeric.h"

namespace reasoning_core {

DiskIndex::DiskIndex(int capacity, const std::vector<DiskEntry>& found)
    : capacity_(capacity), records_(found.size()) {
  std::vector<int> order(found.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int record) { return found[record].last_use; });
  for (const int record : order) {
    records_[record].holds = 1;
    if (found[record].positions > 0) fill(record, found[record]);
    release(record);
  }
}

int DiskIndex::find(const Digest& key) const {
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? kNoRecord : found->second;
}

std::vector<DiskEntry> DiskIndex::entries() const {
  std::vector<DiskEntry> entries(records_.size());
  std::ranges::transform(records_, entries.begin(), &Record::entry);
  return entries;
}

void DiskIndex::hold(int record) {
  if (records_[record].holds++ == 0) by_use_.erase(records_[record].place);
}

void DiskIndex::release(int record) {
  Record& state = records_[record];
  if (--state.holds > 0) return;
  if (state.entry.positions == 0) {
    empty_.push_back(record);
    return;
  }
  state.entry.last_use = next_use();
  state.place = by_use_.insert(by_use_.end(), record);
}

void DiskIndex::touch(int record) {
  hold(record);
  release(record);
}

int DiskIndex::reserve() {
  const bool has_unused = !empty_.empty() || count_of(records_) < capacity_;
  const bool reuse = overwrites_left_ > 0 || !has_unused;
  overwrites_left_ = std::max(0, overwrites_left_ - 1);
  if (reuse && !by_use_.empty()) {
    const int record = by_use_.front();
    hold(record);
    forget(record);
    return record;
  }
  if (!has_unused) return kNoRecord;
  if (empty_.empty()) {
    empty_.push_back(count_of(records_));
    records_.emplace_back();
  }
  const int record = empty_.back();
  empty_.pop_back();
  records_[record].holds = 1;
  return record;
}

void DiskIndex::fill(int record, const DiskEntry& entry) {
  clock_ = std::max(clock_, entry.last_use);
  // A block can be written twice, if its page was pruned and made again during the first write. The
  // second record then stays empty.
  if (by_key_.emplace(entry.key, record).second) records_[record].entry = entry;
}

void DiskIndex::forget(int record) {
  DiskEntry& entry = records_[record].entry;
  if (entry.positions > 0) by_key_.erase(entry.key);
  entry = {};
}

}  // namespace reasoning_core
