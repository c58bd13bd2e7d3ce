#pragma once

#include <cstddef>

namespace reasoning_core::emulator {

// A stack and the registers to resume it with. swapcontext would make a system call each time.
class Fiber {
 public:
  // The thread's own stack, to come back to.
  Fiber() = default;
  // `entry` calls Fiber::begin() first, and never returns.
  Fiber(std::byte* stack, std::size_t bytes, void (*entry)());

  static void begin();
  // From this fiber, which is running, to `next`.
  void switch_to(Fiber& next);

 private:
  static void arrive(void* saved);

  void* stack_pointer_ = nullptr;
  const void* stack_ = nullptr;
  std::size_t stack_bytes_ = 0;
};

}  // namespace reasoning_core::emulator
