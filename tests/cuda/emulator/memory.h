// These functions allocate and track the emulated GPU's memory, in such a way that a stray access
// crashes and a read of unwritten memory shows.
#pragma once

#include <cstddef>

namespace reasoning_core::emulator {

// New memory is "poisoned" by filling it with this byte, which makes every float a NaN.
constexpr int kPoison = 0xFF;

// Memory is on the device, or is pinned host memory, or is host memory that the device has mapped.
enum class Space { kDevice, kPinned, kMapped };

// Returns poisoned memory that lies between two inaccessible guard regions. It ends as close to the
// second guard as 16-byte alignment allows.
std::byte* map_guarded(std::size_t bytes, bool poisons = true);

void* allocate(Space space, std::size_t bytes, int gpu);
// Frees an allocation, whose addresses are then never used again. Returns false if no allocation in
// `space` starts at `start`.
bool release(Space space, void* start);
// Poisons the caller's own memory, and treats it as pinned and mapped until forget() is called.
void adopt(void* start, std::size_t bytes);
bool forget(void* start);
bool lies_in(Space space, const void* start, std::size_t bytes);
// These two track which allocations the host has copied anything into.
void note_upload(const void* address);
bool was_uploaded(const void* address);
// Returns the GPU in whose memory an address lies, or -1.
int gpu_at(const void* address);
std::size_t device_bytes_in_use(int gpu);

// Device memory can be read or written only while a DeviceAccess exists.
class DeviceAccess {
 public:
  DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
  ~DeviceAccess();
};

}  // namespace reasoning_core::emulator
