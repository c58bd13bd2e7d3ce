#pragma once

#include <cstddef>

namespace reasoning_core::bench {

// Loops that do one thing as fast as a core can. They return a value so as not to be removed.
struct Probes {
  const char* name;
  // Reads `bytes`, a multiple of 4 KiB, as 1, 2, 4 or 8 interleaved streams.
  float (*read)(const std::byte* data, std::size_t bytes, int streams, bool prefetch);
  float (*multiply_add)(long iterations, float factor);
  int flops_per_iteration;
};

}  // namespace reasoning_core::bench
