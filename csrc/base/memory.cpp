#include "base/memory.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <iomanip>

#include "base/descriptor.h"
#include "base/fail.h"
#include "base/numeric.h"

namespace reasoning_core {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kArenaBlock = std::size_t{256} << 20;
constexpr std::size_t kCacheLine = 64;
constexpr int kMaxNumaNodes = 1024;

}  // namespace

Mapping::Mapping(std::size_t bytes) : size_(bytes) {
  const bool huge = bytes >= kHugePage;
  const std::size_t alignment = huge ? kHugePage : kCacheLine;
  const std::size_t total = bytes + alignment;
  void* address = ::mmap(nullptr, total, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    fail(ErrorCode::kCapacity, "cannot allocate ", format_bytes(bytes),
         ". Lower kv_cache, max_batch or prefill_chunk, or use a smaller model.");
  }
  mapped_ = {address, Unmap{total}};
  const auto base = reinterpret_cast<std::uintptr_t>(address);
  start_ = static_cast<std::byte*>(address) + (round_up<std::uintptr_t>(base, alignment) - base);
#ifdef MADV_HUGEPAGE
  if (huge) ::madvise(start_, bytes, MADV_HUGEPAGE);
#endif
}

void Mapping::grow_to(std::size_t bytes) {
  if (bytes > size_) *this = Mapping(std::max(bytes, 2 * size_));
}

void Mapping::discard() const { ::madvise(start_, size_, MADV_DONTNEED); }

void Unmap::operator()(void* address) const { ::munmap(address, bytes); }

std::byte* Arena::allocate(std::size_t bytes) {
  bytes = round_up(bytes, kCacheLine);
  if (blocks_in_use_ == 0 || used_ + bytes > blocks_[blocks_in_use_ - 1].size()) {
    if (blocks_in_use_ == blocks_.size()) blocks_.emplace_back();
    blocks_[blocks_in_use_++].grow_to(std::max(bytes, kArenaBlock));
    used_ = 0;
  }
  std::byte* start = blocks_[blocks_in_use_ - 1].data() + used_;
  used_ += bytes;
  allocated_ += bytes;
  return start;
}

void bind_to_numa_node(std::span<std::byte> memory, int node) {
  constexpr int kWordBits = 8 * sizeof(unsigned long);
  if (node < 0 || node >= kMaxNumaNodes) {
    fail(ErrorCode::kArgument, "host_numa_node must be from 0 to ", kMaxNumaNodes - 1, ", got ",
         node);
  }
  if (memory.empty())
    fail(ErrorCode::kArgument, "host_numa_node needs a host_cache of at least a page");
  std::array<unsigned long, kMaxNumaNodes / kWordBits> nodes{};
  nodes[node / kWordBits] = 1UL << node % kWordBits;
  const std::size_t before =
      reinterpret_cast<std::uintptr_t>(memory.data()) % ::sysconf(_SC_PAGESIZE);
  if (::syscall(SYS_mbind, memory.data() - before, memory.size() + before, MPOL_BIND, nodes.data(),
                kMaxNumaNodes + 1, 0) != 0) {
    const int cause = errno;
    fail(ErrorCode::kArgument, "cannot bind host_cache to NUMA node ", node, ": ",
         error_text(cause), ". /sys/devices/system/node/has_memory lists the nodes.");
  }
}

std::string format_bytes(std::size_t bytes) {
  constexpr std::array kUnits{"bytes", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return concat(std::fixed, std::setprecision(unit == 0 ? 0 : 1), value, ' ', kUnits[unit]);
}

}  // namespace reasoning_core
