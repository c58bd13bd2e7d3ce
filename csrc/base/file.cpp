#include "base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <utility>

#include "base/fail.h"

namespace reasoning_core {

// The file is opened with O_NONBLOCK, so that a named pipe is refused below instead of hanging the
// open.
File::File(std::filesystem::path path)
    : path_(std::move(path)), fd_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (!fd_) {
    const int cause = errno;
    fail(cause == ENOENT || cause == ENOTDIR ? ErrorCode::kNotFound : ErrorCode::kModel,
         "cannot open ", path_.string(), ": ", error_text(cause));
  }
  struct stat status{};
  if (::fstat(fd_.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
    fail(ErrorCode::kModel, path_.string(), " is not a regular file");
  }
  size_ = static_cast<std::uint64_t>(status.st_size);
}

void File::read(std::uint64_t offset, std::size_t bytes, void* out) const {
  std::size_t done = 0;
  while (done < bytes) {
    const ssize_t got = ::pread(fd_.get(), static_cast<char*>(out) + done, bytes - done,
                                static_cast<off_t>(offset + done));
    const int cause = errno;
    if (got > 0) {
      done += static_cast<std::size_t>(got);
    } else if (got == 0) {
      fail(ErrorCode::kModel, path_.string(), " is cut short: expected at least ", offset + bytes,
           " bytes. Download it again.");
    } else if (cause != EINTR) {
      fail(ErrorCode::kModel, "cannot read ", path_.string(), ": ", error_text(cause));
    }
  }
}

std::string File::read_all(std::size_t max_bytes) const {
  if (size_ > max_bytes) {
    fail(ErrorCode::kModel, path_.string(), " has ", size_, " bytes; the limit is ", max_bytes);
  }
  std::string contents(size_, '\0');
  read(0, contents.size(), contents.data());
  return contents;
}

void replace_file(const std::filesystem::path& path, std::string_view contents) {
  const std::filesystem::path folder = path.has_parent_path() ? path.parent_path() : ".";
  std::string draft = folder / ".saving-XXXXXX";
  const Descriptor file(::mkostemp(draft.data(), O_CLOEXEC));
  while (file && !contents.empty()) {
    const ssize_t written = ::write(file.get(), contents.data(), contents.size());
    if (written < 0 && errno != EINTR) break;
    contents.remove_prefix(std::max<ssize_t>(written, 0));
  }
  if (!file || !contents.empty() || ::fsync(file.get()) != 0 ||
      ::rename(draft.c_str(), path.c_str()) != 0) {
    const int cause = errno;
    if (file) ::unlink(draft.c_str());
    fail(ErrorCode::kStorage, "cannot write ", path.string(), ": ", error_text(cause));
  }
  ::fsync(Descriptor(::open(folder.c_str(), O_RDONLY | O_CLOEXEC)).get());
}

bool file_exists(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

}  // namespace reasoning_core
