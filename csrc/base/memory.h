// This header has the allocators for large buffers in host memory, such as the weights and the KV
// pool.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace reasoning_core {

// Unmap is the std::unique_ptr deleter for memory that mmap() returned.
struct Unmap {
  std::size_t bytes;
  void operator()(void* address) const;
};

// A Mapping owns zeroed, anonymous memory from mmap(), backed by huge pages where possible. It uses
// no physical memory until it is touched, and its start is aligned to an operating system page.
class Mapping {
 public:
  Mapping() = default;
  explicit Mapping(std::size_t bytes);

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(start_);
  }
  std::size_t size() const { return size_; }
  // Ensures that the size is at least `bytes`. If the mapping has to grow, its contents are lost.
  void grow_to(std::size_t bytes);
  // Gives the physical memory back to the system. The addresses stay valid, and read as zeros.
  void discard() const;

 private:
  std::unique_ptr<void, Unmap> mapped_{nullptr, Unmap{0}};
  std::byte* start_ = nullptr;
  std::size_t size_ = 0;
};

// An Arena is a bump allocator whose memory is freed only when the arena is destroyed. It packs its
// allocations together, so that they fill huge pages.
class Arena {
 public:
  // Returns memory that is aligned to a cache line. It is zeroed, unless the arena was rewound.
  std::byte* allocate(std::size_t bytes);
  // After this, the same sequence of allocations returns the same memory, with its old contents.
  void rewind() { blocks_in_use_ = used_ = allocated_ = 0; }
  std::size_t bytes_allocated() const { return allocated_; }

 private:
  std::vector<Mapping> blocks_;
  std::size_t blocks_in_use_ = 0;
  // This is the number of bytes that are taken in the last block in use.
  std::size_t used_ = 0;
  std::size_t allocated_ = 0;
};

// Binds `memory` to a NUMA node, and must be called before the memory is touched. This is also the
// way to use CXL memory, which Linux presents as a NUMA node.
void bind_to_numa_node(std::span<std::byte> memory, int node);

// Formats a size for a message, as in "1.5 GiB".
std::string format_bytes(std::size_t bytes);

}  // namespace reasoning_core
