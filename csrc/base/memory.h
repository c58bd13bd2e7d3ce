#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace reasoning_core {

// The deleter for what mmap gave.
struct Unmap {
  std::size_t bytes;
  void operator()(void* address) const;
};

// Zeroed memory from the kernel, on huge pages where it can be. It costs nothing until touched, and
// starts at a page of the kernel's.
class Mapping {
 public:
  Mapping() = default;
  explicit Mapping(std::size_t bytes);

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(start_);
  }
  std::size_t size() const { return size_; }
  // The contents are lost if it has to grow.
  void grow_to(std::size_t bytes);

 private:
  std::unique_ptr<void, Unmap> mapped_{nullptr, Unmap{0}};
  std::byte* start_ = nullptr;
  std::size_t size_ = 0;
};

// Hands out memory that lives as long as itself, packed so that huge pages are filled.
class Arena {
 public:
  // Zeroed, and aligned to a cache line.
  std::byte* allocate(std::size_t bytes);
  std::size_t bytes_allocated() const { return allocated_; }

 private:
  std::vector<Mapping> blocks_;
  std::size_t used_ = 0;  // Of the last block.
  std::size_t allocated_ = 0;
};

// Before it is touched. This is also how to use CXL memory, which Linux shows as a node.
void bind_to_numa_node(std::span<std::byte> memory, int node);

// "1.5 GiB", for messages.
std::string format_bytes(std::size_t bytes);

}  // namespace reasoning_core
