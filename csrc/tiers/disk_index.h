#pragma once

#include <cstring>
#include <list>
#include <unordered_map>
#include <vector>

#include "cache/transfer.h"

namespace reasoning_core {

// The in-memory index of the disk cache. The cache is an array of records, each of which can store
// one block. The index maps keys to records, and picks the least recently used record to be
// overwritten. It does no I/O: DiskTier uses it to plan transfers, and DiskStore carries those out.
class DiskIndex {
 public:
  // `found` has the entry that was read from disk for each record. An entry with zero positions
  // marks an empty record.
  explicit DiskIndex(int capacity = 0, const std::vector<DiskEntry>& found = {});

  int capacity() const { return capacity_; }
  int size() const { return static_cast<int>(by_key_.size()); }
  // Returns the record that has this key, or kNoRecord.
  int find(const Digest& key) const;
  const DiskEntry& entry(int record) const { return records_[record].entry; }
  std::vector<DiskEntry> entries() const;

  // Holds are a reference count, and a held record is never overwritten. Releasing the last hold
  // counts as a use of the record.
  void hold(int record);
  void release(int record);
  // Marks the record as just used.
  void touch(int record);

  // Returns a held record into which a new block can be written, and forgets any block that was
  // there. Returns kNoRecord if every record is held.
  int reserve();
  // Makes a reserved record available under the entry's key, once the write has finished.
  void fill(int record, const DiskEntry& entry);
  // Empties a held record that is damaged, or that could not be written.
  void forget(int record);
  // Makes the next reservations overwrite old records in preference to using new ones. It is called
  // after a failed write, since the disk may be full.
  void avoid_growing() { overwrites_left_ = kOverwritesAfterFailure; }
  // Advances the counter by which uses are ordered, and returns its value.
  std::uint64_t next_use() { return ++clock_; }

 private:
  static constexpr int kOverwritesAfterFailure = 256;

  struct Record {
    DiskEntry entry;
    int holds = 0;
    // This is the record's place in by_use_, while it has a block and is not held.
    std::list<int>::iterator place;
  };
  struct KeyHash {
    std::size_t operator()(const Digest& key) const {
      std::size_t hash = 0;
      std::memcpy(&hash, key.data(), sizeof hash);
      return hash;
    }
  };

  int capacity_;
  // This vector grows up to capacity_. The records beyond its end have never been written.
  std::vector<Record> records_;
  std::unordered_map<Digest, int, KeyHash> by_key_;
  // These records may be overwritten. The least recently used comes first.
  std::list<int> by_use_;
  std::vector<int> empty_;
  std::uint64_t clock_ = 0;
  // This many more reservations follow avoid_growing()'s preference.
  int overwrites_left_ = 0;
};

}  // namespace reasoning_core
