// This header runs a kernel on the CPU, one block at a time, with a fiber for each thread of the
// block.
#pragma once

#include <cstddef>
#include <source_location>
#include <span>

namespace reasoning_core::emulator {

constexpr int kLanes = 32;
constexpr int kMostThreads = 1024;
// This is a block's limit on sm_86, which has the least shared memory of the supported GPUs.
constexpr int kMostSharedBytes = 99 << 10;

// On the emulator, a kernel's handle points to a Kernel. `call` unpacks the arguments and calls
// `function`.
struct Kernel {
  void (*call)(const Kernel& kernel, const void* arguments);
  void (*function)();
  std::size_t argument_bytes;
};

void run_kernel(const Kernel& kernel, const void* arguments, int blocks, int threads,
                int shared_bytes);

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

// These functions emulate cp.async. start_copy() poisons its target at once, and the target is
// filled only when the thread waits for the copy in finish_copies(). If `from` is null, the target
// is filled with zeros.
void start_copy(void* to, const void* from);
void commit_copies();
void finish_copies(int commits_left);

bool is_shared_chunk(const void* address);

}  // namespace reasoning_core::emulator
