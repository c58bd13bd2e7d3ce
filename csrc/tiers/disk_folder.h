// The folder of a disk cache. Format 1 has two files for each size of page:
//
//   kv1-<bytes>.pages   record i at i * bytes
//   kv1-<bytes>.index   64 bytes for record i: the key (32), the page's checksum (8), when it was
//                       last used (8), its positions (4), zeros (4), and a checksum of those (8)
//
// Nothing is trusted and no write is ordered: a record counts only if its bytes match the checksum
// that its entry's key seeds. So a crash or any damage can cost pages, and nothing else.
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
// [record], of at most `most`. A damaged one has no positions.
std::vector<DiskEntry> read_entries(const Descriptor& index, std::size_t most);
std::uint64_t page_checksum(const Digest& key, std::span<const std::byte> page);

// One pair of files, of any format.
struct Shelf {
  int format;
  std::size_t page_bytes;
  std::filesystem::path folder;

  std::filesystem::path file(const char* extension) const;
  std::size_t bytes_on_disk() const;
  void remove() const;
};

// The least recently written first. Files of other names are not ours, and are never touched.
std::vector<Shelf> shelves_in(const std::filesystem::path& folder);

// Throws kBusy if another engine or command has the folder.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  Descriptor folder_;
};

struct ShelfReport {
  Shelf shelf;
  std::size_t bytes;
  int pages = 0;
  int damaged = 0;
};

// With `verify` it takes the lock and reads every page. `meanwhile` is called often, and may throw.
std::vector<ShelfReport> inspect_disk_cache(const std::filesystem::path& folder, bool verify,
                                            const std::function<void()>& meanwhile);
// Gives the bytes freed.
std::size_t clear_disk_cache(const std::filesystem::path& folder);

}  // namespace reasoning_core
