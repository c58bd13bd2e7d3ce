#include "tiers/disk_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <charconv>
#include <map>
#include <optional>

#include "base/fail.h"
#include "base/numeric.h"
#include "tiers/file_system.h"

namespace reasoning_core {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLargestPage = std::size_t{1} << 30;

struct StoredEntry {
  Digest key;
  std::uint64_t page_checksum;
  std::uint64_t last_use;
  std::int32_t positions;
  std::int32_t unused;
  std::uint64_t own_checksum;

  std::uint64_t expected_checksum() const {
    return checksum(std::as_bytes(std::span(this, 1)).first(kEntryBytes - sizeof own_checksum));
  }
};

// Returns 0 if the size cannot be read.
std::size_t size_of(const fs::path& path) {
  std::error_code error;
  const std::size_t size = fs::file_size(path, error);
  return error ? 0 : size;
}

std::optional<FilePair> file_pair_of(const fs::path& path) {
  const std::string name = path.filename();
  const std::size_t dash = name.find('-');
  if (!name.starts_with("kv") || dash == std::string::npos) return {};
  FilePair file_pair{0, 0, path.parent_path()};
  std::from_chars(&name[2], &name[dash], file_pair.format);
  std::from_chars(&name[dash + 1], name.data() + name.size(), file_pair.page_bytes);
  if (path != file_pair.file("pages") && path != file_pair.file("index")) return {};
  return file_pair;
}

void inspect(FilePairReport& report, bool verify, const std::function<void()>& meanwhile) {
  const FilePair& file_pair = report.file_pair;
  if (file_pair.format != kDiskFormat || file_pair.page_bytes > kLargestPage) return;
  FileSystem files;
  const auto entries =
      read_entries(files.open(file_pair.file("index"), O_RDONLY | O_NONBLOCK), kMaxRecords);
  const Descriptor pages = files.open(file_pair.file("pages"), O_RDONLY | O_NONBLOCK);
  std::vector<std::byte> page(verify ? file_pair.page_bytes : 0);
  for (std::size_t record = 0; record < entries.size(); ++record) {
    if (entries[record].positions == 0) continue;
    ++report.pages;
    if (!verify) continue;
    meanwhile();
    Io io{pages.get(), false, page, record * page.size()};
    run_blocking(io);
    if (io.error != 0 || page_checksum(entries[record].key, page) != entries[record].checksum) {
      ++report.damaged;
    }
  }
}

}  // namespace

EntryBytes encode(const DiskEntry& entry) {
  StoredEntry stored{entry.key, entry.checksum, entry.last_use, entry.positions, 0, 0};
  stored.own_checksum = stored.expected_checksum();
  return std::bit_cast<EntryBytes>(stored);
}

std::vector<DiskEntry> read_entries(const Descriptor& index, std::size_t most) {
  const auto size = static_cast<std::size_t>(std::max<off_t>(0, ::lseek(index.get(), 0, SEEK_END)));
  std::vector<StoredEntry> stored(std::min(most, size / kEntryBytes));
  Io io{index.get(), false, std::as_writable_bytes(std::span(stored)), 0};
  run_blocking(io);
  std::vector<DiskEntry> entries(stored.size());
  std::ranges::transform(stored, entries.begin(), [](const StoredEntry& entry) {
    const bool sound = entry.own_checksum == entry.expected_checksum() && entry.positions > 0 &&
                       entry.positions <= kPageTokens;
    return sound ? DiskEntry{entry.key, entry.page_checksum, entry.last_use, entry.positions}
                 : DiskEntry{};
  });
  return entries;
}

std::uint64_t page_checksum(const Digest& key, std::span<const std::byte> page) {
  return checksum(page, checksum(std::as_bytes(std::span(key))));
}

fs::path FilePair::file(const char* extension) const {
  return folder / concat("kv", format, "-", page_bytes, ".", extension);
}

std::size_t FilePair::bytes_on_disk() const {
  return size_of(file("pages")) + size_of(file("index"));
}

void FilePair::remove() const {
  for (const char* extension : {"index", "pages"}) {
    std::error_code error;
    fs::remove(file(extension), error);
    if (error)
      fail(ErrorCode::kStorage, "cannot remove ", file(extension).string(), ": ", error.message());
  }
}

std::vector<FilePair> file_pairs_in(const fs::path& folder) {
  std::multimap<fs::file_time_type, FilePair> by_time;
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    std::error_code ignored;
    if (auto file_pair = file_pair_of(file->path()))
      by_time.emplace(file->last_write_time(ignored), *file_pair);
  }
  if (error)
    fail(ErrorCode::kStorage, "cannot list the disk cache ", folder.string(), ": ",
         error.message());
  std::vector<FilePair> file_pairs;
  for (const auto& entry : by_time) {
    std::erase_if(file_pairs,
                  [&](const FilePair& known) { return known.file("") == entry.second.file(""); });
    file_pairs.push_back(entry.second);
  }
  return file_pairs;
}

FolderLock::FolderLock(const fs::path& folder)
    : folder_(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
  if (folder_ && ::flock(folder_.get(), LOCK_EX | LOCK_NB) == 0) return;
  const int cause = errno;
  if (cause == EWOULDBLOCK) {
    fail(ErrorCode::kBusy, "the disk cache ", folder.string(),
         " is in use by another engine. Close that one, or give each a folder of its own.");
  }
  fail(ErrorCode::kStorage, "cannot open the disk cache ", folder.string(), ": ",
       error_text(cause));
}

// Closing the descriptor would not release the lock while a child of fork() has a copy of it.
FolderLock::~FolderLock() { ::flock(folder_.get(), LOCK_UN); }

std::vector<FilePairReport> inspect_disk_cache(const fs::path& folder, bool verify,
                                               const std::function<void()>& meanwhile) {
  std::optional<FolderLock> lock;
  if (verify) lock.emplace(folder);
  std::vector<FilePairReport> reports;
  for (const FilePair& file_pair : file_pairs_in(folder)) {
    reports.push_back({file_pair, file_pair.bytes_on_disk()});
    inspect(reports.back(), verify, meanwhile);
  }
  return reports;
}

std::size_t clear_disk_cache(const fs::path& folder) {
  const FolderLock lock(folder);
  std::size_t freed = 0;
  for (const FilePair& file_pair : file_pairs_in(folder)) {
    freed += file_pair.bytes_on_disk();
    file_pair.remove();
  }
  return freed;
}

}  // namespace reasoning_core
