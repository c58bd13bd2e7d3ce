// The emulator stands in for a GPU and for the CUDA runtime library, so that tests can run the real
// kernels and their host code on the CPU.
//
// The emulator is deliberately hostile, so that code which is right only by luck fails. Blocks,
// warps, lanes and streams run in a seeded random order, and as late as CUDA's rules allow. New
// memory is filled with 0xFF, which reads as NaN. Each allocation ends at an unmapped page, and
// host code cannot touch device memory. A fault becomes a sticky CUDA error, as on a GPU, and
// cudaGetErrorString describes it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace reasoning_core::emulator {

struct Machine {
  std::uint64_t seed = 1;
  // A version of 0 means that no driver is installed.
  int driver_version = 99000;
  int gpus = 1;
  bool has_peer_access = true;
  int capability = 80;
  int multiprocessors = 4;
  // Without this, launches are only counted, so that a test can afford a real model's sizes.
  bool runs_kernels = true;
  // Each GPU has this much.
  std::size_t memory_bytes = std::size_t{128} << 20;
  // Hiding device memory from the host takes two system calls for each allocation at each wait.
  bool hides_memory = true;
  // cudaHostRegister() refuses more than this at once.
  std::size_t pinnable_bytes = SIZE_MAX;
  // These gains simulate faulty hardware. `mma_gain` multiplies all the sums of every mma
  // instruction, and `first_column_gain` multiplies only the sums in its first column.
  float mma_gain = 1;
  float first_column_gain = 1;
  // These plant a missing wait between two GPUs. They lose the wait for an event, or the edge of a
  // graph, that comes after so many others between GPUs.
  int skipped_wait = -1;
  int skipped_edge = -1;
};

struct Counters {
  // This counts the allocations of device memory and of pinned host memory.
  std::int64_t allocations = 0;
  // This counts the allocations, streams, events and graphs that are currently alive.
  std::int64_t resources = 0;
  std::int64_t uploads = 0;
  std::int64_t bytes_downloaded = 0;
  // This counts only the kernels that were launched outside graphs.
  std::int64_t kernel_launches = 0;
  // This is the size of the grid of the last of those.
  int last_blocks = 0;
  std::int64_t graph_launches = 0;
  std::int64_t graphs_built = 0;
  std::int64_t node_updates = 0;
  // This counts the bytes that cp.async instructions read from memory.
  std::int64_t async_bytes = 0;
  // This counts the tiles that ldmatrix could not read in one pass.
  std::int64_t bank_conflicts = 0;
};

// Replaces the emulated machine, and clears any fault. Before the first call, the machine is a
// default Machine, as changed by the environment variables EMULATOR_MEMORY_MIB,
// EMULATOR_GPUS, EMULATOR_CAPABILITY and EMULATOR_MMA_GAIN.
void install(const Machine& machine);
Counters counters();
// Lets the next `count` allocations succeed, and makes the one after them fail.
void fail_allocation_after(int count);

}  // namespace reasoning_core::emulator
