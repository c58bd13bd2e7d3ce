// This header defines the files in a disk cache's folder, and the operations on a whole folder that
// the `cache` command needs. A record is the place of one block. Format 1 has two files for each
// size of block:
//
//   kv1-<bytes>.pages   Record i starts at i * bytes.
//   kv1-<bytes>.index   Record i has an entry of 64 bytes: the key (32), the block's checksum (8),
//                       its last use (8), its positions (4), zeros (4), and a checksum of all
//                       those fields (8).
//
// Nothing in the files is trusted, and writes are not ordered. A record counts only if its bytes
// match its entry's checksum, which is seeded by the key. So a crash or any damage can lose cached
// blocks, but can do no other harm.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "base/descriptor.h"
#include "cache/transfer.h"

namespace reasoning_core {

constexpr int kDiskFormat = 1;
constexpr std::size_t kEntryBytes = 64;
constexpr std::size_t kMaxRecords = std::size_t{1} << 24;

using EntryBytes = std::array<std::byte, kEntryBytes>;
EntryBytes encode(const DiskEntry& entry);
// Reads up to `most` entries of an index file, in the order of their records. A damaged entry is
// returned with zero positions.
std::vector<DiskEntry> read_entries(const Descriptor& index, std::size_t most);
std::uint64_t page_checksum(const Digest& key, std::span<const std::byte> page);

// Names the two files that hold the blocks of one size. Their format may be one that this release
// cannot read.
struct FilePair {
  int format;
  std::size_t page_bytes;
  std::filesystem::path folder;

  // `extension` is "pages" or "index".
  std::filesystem::path file(const char* extension) const;
  std::size_t bytes_on_disk() const;
  void remove() const;
};

// Lists the folder's pairs of files, with the least recently written first. Files with other names
// are not the cache's, and are never touched.
std::vector<FilePair> file_pairs_in(const std::filesystem::path& folder);

// An exclusive lock on a cache folder, which lasts as long as this object. The constructor throws
// kBusy if another engine or command has the lock.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  Descriptor folder_;
};

// What inspect_disk_cache() found in one pair of files. `pages` includes the damaged pages, and
// `damaged` is counted only when verifying.
struct FilePairReport {
  FilePair file_pair;
  std::size_t bytes;
  int pages = 0;
  int damaged = 0;
};

// Reports on each pair of files. With `verify`, it locks the folder, and reads and checks every
// record. It calls `meanwhile` before each read, and that function may throw to interrupt it.
std::vector<FilePairReport> inspect_disk_cache(const std::filesystem::path& folder, bool verify,
                                               const std::function<void()>& meanwhile);
// Locks the folder, removes the cache's files, and returns the bytes freed.
std::size_t clear_disk_cache(const std::filesystem::path& folder);

}  // namespace reasoning_core
