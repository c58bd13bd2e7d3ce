#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "base/warn.h"
#include "tiers/disk_folder.h"
#include "tiers/file_system.h"

namespace reasoning_core {

// Does the disk cache's I/O. It locks the cache's folder, and opens the pair of files for this
// model's size of block (see disk_folder.h). Several of the Mover's threads read and write through
// it at once.
class DiskStore {
 public:
  // All the cache files in the folder together stay within `size_cap` bytes, so other models' files
  // may be removed. `page_bytes` must be a multiple of 4,096.
  DiskStore(const std::filesystem::path& folder, std::size_t size_cap, std::size_t page_bytes,
            std::shared_ptr<FileSystem> files, Warn warn);

  // Returns the number of records that the files may have.
  int capacity() const { return capacity_; }
  std::vector<DiskEntry> read_index() const { return read_entries(index_, capacity_); }
  // Rewrites the whole index file, so that the next start knows the order of use. Nothing else
  // depends on this call, since each entry is also written with its block.
  void write_index(const std::vector<DiskEntry>& entries);
  // Returns an io_uring for one thread, or null where io_uring cannot be used.
  std::shared_ptr<Ring> new_ring() { return has_uring_ ? files_->new_ring() : nullptr; }
  bool has_uring() const { return has_uring_; }

  // Reads or writes each transfer's record, and sets the transfer's `succeeded`. `pages` has the
  // address of each transfer's block in host memory. All the transfers have the same route, and
  // `ring` may be null.
  void carry(Ring* ring, std::span<Transfer* const> batch, std::span<std::byte* const> pages);

 private:
  // Removes the oldest files of other block sizes until the rest take at most half of the cap.
  // Returns the bytes that are left for this store.
  std::size_t make_room(std::size_t size_cap) const;
  Descriptor open(const char* extension, std::size_t most_bytes);
  // Turns on io_uring and O_DIRECT where they work. Returns a description of those that do not, or
  // an empty string.
  std::string choose_fast_paths();
  void allocate_up_to(std::size_t end);
  void run_on_pages(Ring* ring, std::span<Io> ios, const OverlappedWork& meanwhile);
  void write_entry(Transfer& transfer);
  // Warns of the first I/O error, and of no later one.
  void report(const Io& io);

  FilePair file_pair_;
  std::shared_ptr<FileSystem> files_;
  Warn warn_;
  FolderLock lock_;
  int capacity_ = 0;
  Descriptor index_, pages_;
  // This is the same file as pages_, opened with O_DIRECT.
  Descriptor direct_pages_;
  std::atomic<bool> uses_direct_{false};
  bool has_uring_ = false;
  std::atomic_flag warned_;
  std::mutex allocating_;
  // This many bytes of the pages file have been preallocated. allocating_ guards the count.
  std::size_t allocated_ = 0;
};

}  // namespace reasoning_core
