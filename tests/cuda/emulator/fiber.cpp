#include "emulator/fiber.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdint>

// Pushes the registers that a call must keep, swaps stacks, and pops the other fiber's.
extern "C" void rc_switch_stack(void** save, void* resume);

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .type rc_switch_stack, @function
rc_switch_stack:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection)");
constexpr int kFrameWords = 8;  // The last keeps the entry's stack aligned as after a call.
constexpr int kReturnWord = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .balign 4
  .macro each_pair op
  \op x19, x20, [sp, 0]
  \op x21, x22, [sp, 16]
  \op x23, x24, [sp, 32]
  \op x25, x26, [sp, 48]
  \op x27, x28, [sp, 64]
  \op x29, x30, [sp, 80]
  \op d8, d9, [sp, 96]
  \op d10, d11, [sp, 112]
  \op d12, d13, [sp, 128]
  \op d14, d15, [sp, 144]
  .endm
  .type rc_switch_stack, %function
rc_switch_stack:
  sub sp, sp, 160
  each_pair stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  each_pair ldp
  add sp, sp, 160
  ret
  .popsection)");
constexpr int kFrameWords = 20;
constexpr int kReturnWord = 11;
#else
#error "The emulator runs on x86-64 and AArch64."
#endif

namespace reasoning_core::emulator {

Fiber::Fiber(std::byte* stack, std::size_t bytes, void (*entry)())
    : stack_(stack), stack_bytes_(bytes) {
  ASAN_UNPOISON_MEMORY_REGION(stack, bytes);  // A fault abandons its frames.
  auto* frame = reinterpret_cast<std::uintptr_t*>(stack + bytes) - kFrameWords;
  std::fill_n(frame, kFrameWords, 0);
  frame[kReturnWord] = reinterpret_cast<std::uintptr_t>(entry);
  stack_pointer_ = frame;
}

void Fiber::begin() { arrive(nullptr); }

#if defined(__SANITIZE_ADDRESS__)

namespace {
Fiber* left = nullptr;
}

// This is also how the bounds of the thread's own stack become known.
void Fiber::arrive(void* saved) {
  __sanitizer_finish_switch_fiber(saved, &left->stack_, &left->stack_bytes_);
}

void Fiber::switch_to(Fiber& next) {
  void* saved = nullptr;
  left = this;
  __sanitizer_start_switch_fiber(&saved, next.stack_, next.stack_bytes_);
  rc_switch_stack(&stack_pointer_, next.stack_pointer_);
  arrive(saved);
}

#else

void Fiber::arrive(void* /*saved*/) {}
void Fiber::switch_to(Fiber& next) { rc_switch_stack(&stack_pointer_, next.stack_pointer_); }

#endif

}  // namespace reasoning_core::emulator
