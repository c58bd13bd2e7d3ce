// This header runs a kernel on the CPU, one block at a time, with a fiber for each thread of the
// block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <source_location>
#include <span>
#include <vector>

namespace reasoning_core::emulator {

constexpr int kLanes = 32;
constexpr int kMostThreads = 1024;
// A GPU before Hopper gets the limit of sm_86, which has the least shared memory for a block.
constexpr int most_shared_bytes(int capability) { return (capability == 90 ? 227 : 99) << 10; }

// On the emulator, a kernel's handle points to a Kernel. `call` unpacks the arguments and calls
// `function`.
struct Kernel {
  void (*call)(const Kernel& kernel, const void* arguments);
  void (*function)();
  std::size_t argument_bytes;
};

// If the kernel `overlaps` the one before it, it must wait for that before it ends.
void run_kernel(const Kernel& kernel, const void* arguments, int blocks, int threads,
                int shared_bytes, bool overlaps);

// Only the code of a running kernel may use the declarations below.

// A Place identifies a GPU thread and its block's shared memory. `here` is that of the running
// thread.
struct Place {
  int thread;
  int block;
  std::span<std::byte> shared;
};
extern Place here;

using Site = std::source_location;
// An Instruction executes one warp-wide instruction, given a pointer to each lane's operands.
using Instruction = void (*)(void* const (&operands)[kLanes]);

// run_in_warp() waits for every lane of the warp, and wait_for_block() for every thread of the
// block. All of them must arrive from the same `site` in the source.
void run_in_warp(Instruction instruction, void* operands, Site site);
void wait_for_block(Site site);

// A warp that waits for another calls this between its looks. If no warp has called note_progress()
// meanwhile, that is a deadlock.
void let_others_run(Site site);
void note_progress();
void wait_for_earlier_kernels();
// Reports a fault, and leaves the running thread for good.
void trap(const char* what);

// These functions emulate cp.async. start_copy() poisons its target at once, and the target is
// filled only when the thread waits for the copy in finish_copies(). If `from` is null, the target
// is filled with zeros.
void start_copy(void* to, const void* from);
void commit_copies();
void finish_copies(int commits_left);

struct Copy {
  void* to;
  const void* from;
  int commit;
};
// Hands over the running thread's unfinished copies.
std::vector<Copy> take_copies();

// These are the two ends of any asynchronous copy of one chunk.
void prepare_copy(void* to, const void* from);
void complete_copy(void* to, const void* from);

bool is_shared_chunk(const void* address);
// Shared memory starts at the address 0.
std::uint32_t shared_address(const void* pointer);

}  // namespace reasoning_core::emulator
