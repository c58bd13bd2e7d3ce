#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/descriptor.h"

namespace reasoning_core {

// A File is a file that is open for reading from any thread, usually one of a model's files.
// Opening a missing file throws kNotFound, and every other failure throws kModel.
//
// The file is read and not memory-mapped, because a mapping would count as a second copy of the
// weights, and would kill the process if the file shrank.
class File {
 public:
  explicit File(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::uint64_t size() const { return size_; }
  // Reads exactly `bytes` bytes at `offset` into `out`. Throws if the file ends sooner.
  void read(std::uint64_t offset, std::size_t bytes, void* out) const;
  // Returns the whole file. Throws if the file is larger than `max_bytes`.
  std::string read_all(std::size_t max_bytes) const;

 private:
  std::filesystem::path path_;
  Descriptor fd_;
  std::uint64_t size_ = 0;
};

// Replaces the file at `path` atomically. The contents go to a temporary file that only the user
// can access, which is renamed to `path` once it is wholly on the disk. Throws kStorage on failure.
void replace_file(const std::filesystem::path& path, std::string_view contents);

bool file_exists(const std::filesystem::path& path);

}  // namespace reasoning_core
