#include "emulator/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <new>

#include "base/numeric.h"
#include "emulator/state.h"

namespace reasoning_core::emulator {
namespace {

constexpr std::size_t kGuardBytes = std::size_t{1} << 20;
constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Allocation {
  Space space;
  std::size_t bytes;
  int gpu = -1;
  bool uploaded = false;
};
std::map<std::uintptr_t, Allocation> allocations;

// Calls use(first, bytes) with the whole pages under a range.
template <class Use>
void with_pages(std::uintptr_t start, std::size_t bytes, const Use& use) {
  static const auto page = static_cast<std::uintptr_t>(::sysconf(_SC_PAGESIZE));
  const std::uintptr_t first = start / page * page;
  use(reinterpret_cast<void*>(first), round_up(start + bytes, page) - first);
}

void protect(std::uintptr_t start, std::size_t bytes, int access) {
  with_pages(start, bytes, [&](void* first, std::size_t size) { ::mprotect(first, size, access); });
}

// The address must lie in an allocation.
Allocation& allocation_at(const void* address) {
  return std::prev(allocations.upper_bound(reinterpret_cast<std::uintptr_t>(address)))->second;
}

void protect_device(int access) {
  if (!state.machine.hides_memory) return;
  for (const auto& [start, allocation] : allocations) {
    if (allocation.space == Space::kDevice) protect(start, allocation.bytes, access);
  }
}

}  // namespace

std::byte* map_guarded(std::size_t bytes, bool poisons) {
  const std::size_t inside = round_up(bytes, kGuardBytes);
  void* region = ::mmap(nullptr, inside + 2 * kGuardBytes, PROT_NONE, kUnbacked, -1, 0);
  if (region == MAP_FAILED) throw std::bad_alloc();
  std::byte* start =
      static_cast<std::byte*>(region) + kGuardBytes + inside - round_up<std::size_t>(bytes, 16);
  with_pages(reinterpret_cast<std::uintptr_t>(start), bytes, [=](void* first, std::size_t size) {
    ::mprotect(first, size, PROT_READ | PROT_WRITE);
    if (poisons) std::memset(first, kPoison, size);
  });
  return start;
}

void* allocate(Space space, std::size_t bytes, int gpu) {
  std::byte* start = map_guarded(bytes, state.machine.runs_kernels);
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  allocations[address] = {space, bytes, gpu};
  if (space == Space::kDevice && state.machine.hides_memory) protect(address, bytes, PROT_NONE);
  return start;
}

bool release(Space space, void* start) {
  const auto found = allocations.find(reinterpret_cast<std::uintptr_t>(start));
  if (found == allocations.end() || found->second.space != space) return false;
  with_pages(found->first, found->second.bytes, [](void* first, std::size_t size) {
    if (::mmap(first, size, PROT_NONE, kUnbacked | MAP_FIXED, -1, 0) == MAP_FAILED) {
      throw std::bad_alloc();
    }
  });
  allocations.erase(found);
  return true;
}

void adopt(void* start, std::size_t bytes) {
  std::memset(start, kPoison, bytes);
  allocations[reinterpret_cast<std::uintptr_t>(start)] = {Space::kMapped, bytes};
}

bool forget(void* start) {
  return lies_in(Space::kMapped, start, 1) &&
         allocations.erase(reinterpret_cast<std::uintptr_t>(start)) == 1;
}

bool lies_in(Space space, const void* start, std::size_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return false;
  --found;
  return found->second.space == space && address + bytes <= found->first + found->second.bytes;
}

void note_upload(const void* address) { allocation_at(address).uploaded = true; }
bool was_uploaded(const void* address) { return allocation_at(address).uploaded; }

int gpu_at(const void* address) {
  return lies_in(Space::kDevice, address, 1) ? allocation_at(address).gpu : -1;
}

std::size_t device_bytes_in_use(int gpu) {
  std::size_t total = 0;
  for (const auto& [start, allocation] : allocations) {
    if (allocation.space == Space::kDevice && allocation.gpu == gpu) total += allocation.bytes;
  }
  return total;
}

DeviceAccess::DeviceAccess() { protect_device(PROT_READ | PROT_WRITE); }
DeviceAccess::~DeviceAccess() { protect_device(PROT_NONE); }

}  // namespace reasoning_core::emulator
