#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "base/warn.h"
#include "tiers/disk_folder.h"
#include "tiers/file_system.h"

namespace reasoning_core {

// One engine's pair of files in a disk cache, open for reading and writing from many threads.
class DiskStore {
 public:
  // The folder's files stay within `size_cap` together. `page_bytes` is a multiple of 4,096.
  DiskStore(const std::filesystem::path& folder, std::size_t size_cap, std::size_t page_bytes,
            std::shared_ptr<FileSystem> files, Warn warn);

  int capacity() const { return capacity_; }
  std::vector<DiskEntry> read_index() const { return read_entries(index_, capacity_); }
  // To keep the order of use for the next start. Nothing else depends on it.
  void write_index(const std::vector<DiskEntry>& entries);
  // Null where io_uring cannot be used.
  std::shared_ptr<Ring> new_ring() { return has_uring_ ? files_->new_ring() : nullptr; }
  bool has_uring() const { return has_uring_; }

  // Reads or writes each transfer's record, at the memory that `pages` has for it.
  void carry(Ring* ring, std::span<Transfer* const> batch, std::span<std::byte* const> pages);

 private:
  std::size_t make_room(std::size_t size_cap) const;
  Descriptor open(const char* extension, std::size_t most_bytes);
  std::string choose_fast_paths();
  void allocate_up_to(std::size_t end);
  void run_on_pages(Ring* ring, std::span<Io> ios, const Meanwhile& meanwhile);
  void write_entry(Transfer& transfer);
  void report(const Io& io);

  Shelf shelf_;
  std::shared_ptr<FileSystem> files_;
  Warn warn_;
  FolderLock lock_;
  int capacity_ = 0;
  Descriptor index_, pages_;
  Descriptor direct_pages_;  // The same file, with O_DIRECT.
  std::atomic<bool> uses_direct_{false};
  bool has_uring_ = false;
  std::atomic_flag warned_;
  std::mutex allocating_;
  std::size_t allocated_ = 0;  // Of the pages' file.
};

}  // namespace reasoning_core
