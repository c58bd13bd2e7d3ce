#pragma once

#include <algorithm>
#include <random>

#include "backend/cuda/runtime.h"
#include "base/numeric.h"

namespace reasoning_core::bench {

inline void copy_on_gpu(void* to, const void* from, std::size_t bytes, const cuda::Stream& stream) {
  cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream.get()), "copying");
}

// Fills the GPU's memory with halves between -1 and 1, which repeat after a MiB or so. Zeros would
// draw less power, and so run at a higher clock.
inline void fill_with_noise(void* start, std::size_t bytes, const cuda::Stream& stream, int seed) {
  auto* to = static_cast<std::byte*>(start);
  const std::size_t piece = std::min<std::size_t>(bytes, 1'000'192);
  cuda::PinnedMemory noise;
  noise.grow_to(piece);
  std::mt19937 random(seed);
  std::uniform_real_distribution<float> unit(-1, 1);
  std::generate_n(noise.data<cuda::Half>(), piece / 2, [&] { return float_to_f16(unit(random)); });
  stream.upload(to, noise.data(), piece);
  for (std::size_t done = piece; done < bytes; done *= 2)
    copy_on_gpu(to + done, to, std::min(done, bytes - done), stream);
  stream.wait();
}

}  // namespace reasoning_core::bench
