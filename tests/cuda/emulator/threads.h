// Runs a kernel, with a fiber for each thread of a block, and one block at a time.
#pragma once

#include <cstddef>
#include <source_location>
#include <span>

namespace reasoning_core::emulator {

constexpr int kLanes = 32;
constexpr int kMostThreads = 1024;
constexpr int kMostSharedBytes = 99 << 10;  // As on sm_86, which has the least.

// What a kernel's handle points to.
struct Kernel {
  void (*call)(const Kernel& kernel, const void* arguments);
  void (*function)();
  std::size_t argument_bytes;
};

void run_kernel(const Kernel& kernel, const void* arguments, int blocks, int threads,
                int shared_bytes);

// The rest is for kernels.

struct Place {
  int thread;
  int block;
  std::span<std::byte> shared;
};
extern Place here;

using Site = std::source_location;
// Carries out an instruction, given each lane's operands.
using Instruction = void (*)(void* const (&operands)[kLanes]);

// Every lane of the warp, or thread of the block, must come to the same `site`.
void run_in_warp(Instruction instruction, void* operands, Site site);
void wait_for_block(Site site);

// The target is poisoned at once, and filled only when the thread waits for it.
void start_copy(void* to, const void* from);  // `from` is null for zeros.
void commit_copies();
void finish_copies(int commits_left);

bool is_shared_chunk(const void* address);

}  // namespace reasoning_core::emulator
