// A stand-in for a GPU and for cudart, which runs the real kernels and host code on the CPU.
//
// It is hostile, so that code which is right only by luck fails. Blocks, warps, lanes and streams
// run in a seeded random order, and as late as the rules allow. New memory is 0xFF, which is NaN.
// Allocations end at an unmapped page, and the host cannot touch them. A fault is a lasting CUDA
// error, as on a GPU, and cudaGetErrorString describes it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace reasoning_core::emulator {

struct Machine {
  std::uint64_t seed = 1;
  int driver_version = 99000;  // 0 if there is none.
  int gpus = 1;
  int capability = 80;
  std::size_t memory_bytes = std::size_t{128} << 20;
  // Faulty hardware: every mma's sums are multiplied by this, or only those in its first column.
  float mma_gain = 1;
  float first_column_gain = 1;
};

struct Counters {
  std::int64_t allocations = 0;  // On the GPU or pinned.
  std::int64_t resources = 0;    // Allocations, streams, events and graphs that are alive.
  std::int64_t uploads = 0;
  std::int64_t bytes_downloaded = 0;
  std::int64_t kernel_launches = 0;  // Outside graphs.
  std::int64_t graph_launches = 0;
  std::int64_t graphs_built = 0;
  std::int64_t node_updates = 0;
  std::int64_t async_bytes = 0;     // Read from memory by cp.async.
  std::int64_t bank_conflicts = 0;  // Tiles that ldmatrix could not read in one pass.
};

// Replaces the machine, and clears a fault. Until then it is a default Machine, but for
// EMULATOR_MEMORY_MIB and EMULATOR_MMA_GAIN in the environment.
void install(const Machine& machine);
Counters counters();
// The allocation after this many more fails.
void fail_allocation_after(int count);

}  // namespace reasoning_core::emulator
