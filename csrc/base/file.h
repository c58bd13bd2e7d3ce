#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/descriptor.h"

namespace reasoning_core {

// A model's file, open for reading from any thread. It is read and not mapped: a mapping would
// count as a second copy of the weights, and would kill the process if the file shrank.
class File {
 public:
  explicit File(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::uint64_t size() const { return size_; }
  void read(std::uint64_t offset, std::size_t bytes, void* out) const;
  std::string read_all(std::size_t max_bytes) const;

 private:
  std::filesystem::path path_;
  Descriptor fd_;
  std::uint64_t size_ = 0;
};

// Writes a new file, private to the user, that takes the path only once it is on the disk whole.
void replace_file(const std::filesystem::path& path, std::string_view contents);

bool file_exists(const std::filesystem::path& path);

}  // namespace reasoning_core
