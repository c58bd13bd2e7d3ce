#include "tiers/disk_store.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>

#include "base/fail.h"
#include "base/memory.h"

namespace reasoning_core {
namespace {

namespace fs = std::filesystem;

// The pages file is preallocated ahead of its writes by its own size, within these bounds.
constexpr std::size_t kLeastAhead = std::size_t{1} << 20;
constexpr std::size_t kMostAhead = std::size_t{256} << 20;
constexpr const char* kSlowerBecause = "the disk cache uses ordinary I/O, which is slower: ";
constexpr const char* kNoDirect = "the file system refuses O_DIRECT";

fs::path created(const fs::path& folder) {
  std::error_code error;
  if (fs::create_directories(folder, error)) fs::permissions(folder, fs::perms::owner_all, error);
  if (error)
    fail(ErrorCode::kStorage, "cannot make the disk cache ", folder.string(), ": ",
         error.message());
  return folder;
}

}  // namespace

DiskStore::DiskStore(const fs::path& folder, std::size_t size_cap, std::size_t page_bytes,
                     std::shared_ptr<FileSystem> files, Warn warn)
    : file_pair_{kDiskFormat, page_bytes, folder},
      files_(std::move(files)),
      warn_(std::move(warn)),
      lock_(created(folder)) {
  const std::size_t record_bytes = page_bytes + kEntryBytes;
  if (size_cap < 2 * record_bytes) {
    fail(ErrorCode::kArgument, "disk_cache_size is ", format_bytes(size_cap),
         ", but it must hold two pages of this model, which take ", format_bytes(2 * record_bytes));
  }
  capacity_ = static_cast<int>(std::min(kMaxRecords, make_room(size_cap) / record_bytes));
  index_ = open("index", capacity_ * kEntryBytes);
  pages_ = open("pages", capacity_ * page_bytes);
  if (const std::string lacking = choose_fast_paths(); !lacking.empty()) {
    warn_(concat(kSlowerBecause, lacking));
  }
}

std::size_t DiskStore::make_room(std::size_t size_cap) const {
  std::vector<FilePair> others = file_pairs_in(file_pair_.folder);
  std::erase_if(others,
                [&](const FilePair& other) { return other.file("") == file_pair_.file(""); });
  std::size_t taken = 0;
  for (const FilePair& other : others) taken += other.bytes_on_disk();
  for (const FilePair& other : others) {
    if (taken <= size_cap / 2) break;
    taken -= std::min(taken, other.bytes_on_disk());
    other.remove();
  }
  return size_cap - taken;
}

Descriptor DiskStore::open(const char* extension, std::size_t most_bytes) {
  const fs::path path = file_pair_.file(extension);
  Descriptor file = files_->open(path, O_RDWR | O_CREAT);
  struct stat status{};
  const bool opened = file && ::fstat(file.get(), &status) == 0;
  // Another user's file could hold KV that was made up to change the output.
  if (opened && (!S_ISREG(status.st_mode) || status.st_uid != ::geteuid())) {
    fail(ErrorCode::kStorage, path.string(),
         " is not a plain file of this user. Use another folder.");
  }
  if (!opened || (std::cmp_greater(status.st_size, most_bytes) &&
                  ::ftruncate(file.get(), static_cast<off_t>(most_bytes)) != 0)) {
    const int cause = errno;
    fail(ErrorCode::kStorage, "cannot open ", path.string(), ": ", error_text(cause));
  }
  // The file may have been copied here with wider permissions.
  ::fchmod(file.get(), S_IRUSR | S_IWUSR);
  return file;
}

std::string DiskStore::choose_fast_paths() {
  std::string lacking;
  has_uring_ = files_->new_ring() != nullptr;
  if (!has_uring_) lacking = "io_uring is not available (" + error_text(errno) + ")";
  direct_pages_ = files_->open(file_pair_.file("pages"), O_RDWR | O_DIRECT);
  uses_direct_ = static_cast<bool>(direct_pages_);
  if (!uses_direct_) lacking += concat(lacking.empty() ? "" : ", and ", kNoDirect);
  return lacking;
}

void DiskStore::write_index(const std::vector<DiskEntry>& entries) {
  std::vector<EntryBytes> bytes(entries.size());
  std::ranges::transform(entries, bytes.begin(), encode);
  Io io{index_.get(), true, std::as_writable_bytes(std::span(bytes)), 0};
  files_->run(nullptr, {&io, 1}, {});
}

// Space is allocated ahead because file systems serialise the writes that lengthen a file. An error
// is ignored here, since the write that follows will fail too.
void DiskStore::allocate_up_to(std::size_t end) {
  const std::scoped_lock lock(allocating_);
  if (end <= allocated_) return;
  const std::size_t ahead =
      std::min(std::clamp(end, kLeastAhead, kMostAhead) + end, capacity_ * file_pair_.page_bytes);
  ::fallocate(pages_.get(), 0, static_cast<off_t>(allocated_),
              static_cast<off_t>(ahead - allocated_));
  allocated_ = ahead;
}

// Some file systems accept O_DIRECT when a file is opened, and refuse it when it is used.
void DiskStore::run_on_pages(Ring* ring, std::span<Io> ios, const OverlappedWork& meanwhile) {
  if (uses_direct_) {
    for (Io& io : ios) io.fd = direct_pages_.get();
    files_->run(ring, ios, meanwhile);
    if (std::ranges::find(ios, EINVAL, &Io::error) == ios.end()) return;
    if (uses_direct_.exchange(false)) warn_(concat(kSlowerBecause, kNoDirect));
    for (Io& io : ios) io = {pages_.get(), io.write, io.bytes, io.offset};
  }
  files_->run(ring, ios, meanwhile);
}

void DiskStore::carry(Ring* ring, std::span<Transfer* const> batch,
                      std::span<std::byte* const> pages) {
  const bool write = batch.front()->route == Route::kToDisk;
  std::vector<Io> ios;
  ios.reserve(batch.size());
  for (std::size_t i = 0; i < batch.size(); ++i) {
    ios.push_back({pages_.get(),
                   write,
                   {pages[i], file_pair_.page_bytes},
                   batch[i]->record * file_pair_.page_bytes});
  }
  if (write) allocate_up_to(std::ranges::max(ios, {}, &Io::offset).offset + file_pair_.page_bytes);
  const auto checksum_of = [&](std::size_t i) {
    return page_checksum(batch[i]->entry.key, ios[i].bytes);
  };
  run_on_pages(ring, ios, [&] {
    for (std::size_t i = 0; write && i < batch.size(); ++i)
      batch[i]->entry.checksum = checksum_of(i);
  });
  for (std::size_t i = 0; i < batch.size(); ++i) {
    Transfer& transfer = *batch[i];
    report(ios[i]);
    if (ios[i].error != 0) continue;
    if (write) {
      write_entry(transfer);
    } else {
      transfer.succeeded = checksum_of(i) == transfer.entry.checksum;
    }
  }
}

void DiskStore::write_entry(Transfer& transfer) {
  EntryBytes bytes = encode(transfer.entry);
  Io io{index_.get(), true, bytes, transfer.record * kEntryBytes};
  files_->run(nullptr, {&io, 1}, {});
  report(io);
  transfer.succeeded = io.error == 0;
}

// A crash can leave a file that ends too soon (ENODATA). That is only a cache miss.
void DiskStore::report(const Io& io) {
  if (io.error == 0 || io.error == ENODATA || warned_.test_and_set()) return;
  warn_(concat("cannot ", io.write ? "write to" : "read from", " the disk cache ",
               file_pair_.folder.string(), ": ", error_text(io.error),
               ". Pages that it loses will be computed again."));
}

}  // namespace reasoning_core
