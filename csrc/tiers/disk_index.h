#pragma once

#include <cstring>
#include <list>
#include <unordered_map>
#include <vector>

#include "cache/transfer.h"

namespace reasoning_core {

// Which record of the disk cache holds which page, and which is overwritten next. It does no I/O.
class DiskIndex {
 public:
  // `found` is [record], with no positions where a record is empty.
  explicit DiskIndex(int capacity = 0, const std::vector<DiskEntry>& found = {});

  int capacity() const { return capacity_; }
  int size() const { return static_cast<int>(by_key_.size()); }
  // kNoRecord if it is not there.
  int find(const Digest& key) const;
  const DiskEntry& entry(int record) const { return records_[record].entry; }
  std::vector<DiskEntry> entries() const;

  // A held record is never overwritten. Letting go counts as a use.
  void hold(int record);
  void release(int record);
  void touch(int record);

  // A held record for a new page, or kNoRecord if all are held. Its old page is forgotten.
  int reserve();
  // The write to a reserved record is done.
  void fill(int record, const DiskEntry& entry);
  // A held record is damaged, or could not be written.
  void forget(int record);
  // The disk may be full, so for a while it is better to overwrite than to grow.
  void avoid_growing() { reuses_first_ = kReusesAfterFailure; }
  std::uint64_t next_use() { return ++clock_; }

 private:
  static constexpr int kReusesAfterFailure = 256;

  struct Record {
    DiskEntry entry;
    int holds = 0;
    std::list<int>::iterator place;  // In by_use_, if it has a page and no hold.
  };
  struct KeyHash {
    std::size_t operator()(const Digest& key) const {
      std::size_t hash = 0;
      std::memcpy(&hash, key.data(), sizeof hash);
      return hash;
    }
  };

  int capacity_;
  std::vector<Record> records_;  // Those beyond have never been written.
  std::unordered_map<Digest, int, KeyHash> by_key_;
  std::list<int> by_use_;
  std::vector<int> empty_;
  std::uint64_t clock_ = 0;
  int reuses_first_ = 0;
};

}  // namespace reasoning_core
