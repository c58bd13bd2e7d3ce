// Compiled once for each instruction set, like the kernels.
#include "probes.h"

#include "backend/cpu/kernels/simd.h"

namespace reasoning_core::cpu {
namespace {

float read(const std::byte* data, std::size_t bytes, int streams, bool prefetch) {
  const std::size_t length = bytes / streams;
  Words seen{};
  for (std::size_t line = 0; line < length; line += 64) {
    for (int stream = 0; stream < streams; ++stream) {
      const std::byte* at = data + stream * length + line;
      if (prefetch) __builtin_prefetch(at + 2048, 0, 2);
      for (std::size_t part = 0; part < 64; part += sizeof(Words)) seen |= load<Words>(at + part);
    }
  }
  return sum_lanes(bits_as<Floats>(seen));
}

float multiply_add(long iterations, float factor) {
  Floats sums[kAccumulators];
  for (int i = 0; i < kAccumulators; ++i) sums[i] = splat(static_cast<float>(i));
  const Floats scale = splat(factor);
  for (long iteration = 0; iteration < iterations; ++iteration) {
    RC_UNROLL for (Floats& sum : sums) sum = fma(sum, scale, scale);
  }
  Floats total{};
  for (const Floats sum : sums) total += sum;
  return sum_lanes(total);
}

}  // namespace

extern const bench::Probes RC_ISA_TABLE;
const bench::Probes RC_ISA_TABLE{RC_ISA_NAME, read, multiply_add, 2 * kLanes * kAccumulators};

}  // namespace reasoning_core::cpu
