#pragma once

#include <cstddef>

namespace reasoning_core::bench {

// Probes holds the loops with which LimitMeter measures the machine, compiled for one instruction
// set. Each loop does one thing as fast as a core can, and returns a value so that the compiler
// cannot remove it.
struct Probes {
  const char* name;
  // Reads `bytes`, a multiple of 4 KiB, as 1, 2, 4 or 8 interleaved streams.
  float (*read)(const std::byte* data, std::size_t bytes, int streams, bool prefetch);
  float (*multiply_add)(long iterations, float factor);
  int flops_per_iteration;
};

}  // namespace reasoning_core::bench
