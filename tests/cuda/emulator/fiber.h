#pragma once

#include <cstddef>

namespace reasoning_core::emulator {

// A Fiber is a stack, together with the registers needed to resume it. The emulator runs each GPU
// thread on a fiber. It does not use swapcontext, which would make a system call at each switch.
class Fiber {
 public:
  // Makes a fiber that stands for the calling thread's own stack, so that other fibers can switch
  // back to it.
  Fiber() = default;
  // Makes a fiber that will run `entry` on `stack`. `entry` must call Fiber::begin() first, and
  // must never return.
  Fiber(std::byte* stack, std::size_t bytes, void (*entry)());

  static void begin();
  // Suspends this fiber, which must be the one that is running, and resumes `next`.
  void switch_to(Fiber& next);

 private:
  static void arrive(void* saved);

  void* stack_pointer_ = nullptr;
  const void* stack_ = nullptr;
  std::size_t stack_bytes_ = 0;
};

}  // namespace reasoning_core::emulator
