#pragma once

#include <cstddef>

namespace reasoning_core::emulator {

constexpr int kPoison = 0xFF;

enum class Space { kDevice, kPinned, kMapped };

// Poisoned, between unmapped pages, and as close to the second as 16-byte alignment allows.
std::byte* map_guarded(std::size_t bytes);

void* allocate(Space space, std::size_t bytes);
// False if it is no such allocation. Its addresses are never used again.
bool release(Space space, void* start);
// Makes the caller's memory pinned and mapped, until it is forgotten.
void adopt(void* start, std::size_t bytes);
bool forget(void* start);
bool lies_in(Space space, const void* start, std::size_t bytes);
std::size_t device_bytes_in_use();

// Device memory can be touched only while one of these exists.
class DeviceAccess {
 public:
  DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
  ~DeviceAccess();
};

}  // namespace reasoning_core::emulator
