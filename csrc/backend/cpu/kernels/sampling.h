// These are the vectorised passes over the vocabulary that the CPU's sampler is built from. The
// Kernels struct in backend/cpu/kernels.h has their contracts. A "weight" is an unnormalised
// probability.
#pragma once

#include "backend/cpu/kernels/simd.h"
#include "backend/sampling.h"

namespace reasoning_core::cpu {
namespace {

float max_value(const float* values, int size) {
  Floats even = splat(-kInfinity);
  Floats odd = even;
  for (int i = 0; i < size; i += 2 * kLanes) {
    even = max(even, load(values + i));
    odd = max(odd, load(values + i + kLanes));
  }
  return max_lane(max(even, odd));
}

// Sums the vectors term(i) for i from 0 to `size` in steps of kLanes. Short ranges are summed in
// floats and their totals in a double, so that 150,000 small terms are not rounded away against one
// large one.
template <class Term>
RC_INLINE float sum_terms(int size, const Term& term) {
  constexpr int kRun = 64 * kLanes;
  double total = 0;
  for (int start = 0; start < size; start += kRun) {
    Floats sums{};
    for (int i = start; i < min(size, start + kRun); i += kLanes) sums += term(i);
    total += sum_lanes(sums);
  }
  return static_cast<float>(total);
}

float softmax_weights(const float* logits, int size, float peak, float sharpness, float* out) {
  return sum_terms(size, [=](int i) {
    const Floats weights = exp2((load(logits + i) - peak) * (sharpness * kLog2E));
    store(out + i, weights);
    return weights;
  });
}

float sum_of_gaps(const float* logits, const float* weights, int size, float peak) {
  return -sum_terms(size, [=](int i) {
    return load(weights + i) * max(splat(-kWidestGap), load(logits + i) - peak);
  });
}

float sum_from(const float* weights, int size, float floor) {
  return sum_terms(size, [=](int i) {
    const Floats values = load(weights + i);
    return values >= floor ? values : Floats{};
  });
}

int find_from(const float* values, int start, int size, float floor) {
  int i = start;
  for (; i % kLanes != 0; ++i) {
    if (values[i] >= floor) return i;
  }
  while (i < size && !any(load(values + i) >= floor)) i += kLanes;
  while (i < size && !(values[i] >= floor)) ++i;
  return i;
}

// Samples a token by the Gumbel-max trick, in the form of an exponential race. Token i arrives at
// the time -log(1 - u_i) / weight_i, where u_i is a uniform number hashed from the key and i, and
// the first token to arrive wins. That time is at least u_i / weight_i, a bound that rules out all
// but a few tokens without computing a logarithm.
int draw(const float* weights, int size, float floor, std::uint64_t noise_key) {
  int winner = -1;
  // A token's speed is the reciprocal of its arrival time.
  double best_speed = 0;
  // A token can win only if its weight is at least its integer noise times this bar. The bar is
  // best_speed / 2^31, lowered a little to allow for rounding.
  float bar = 0;
  for (int i = 0; i < size; i += kLanes) {
    const Floats values = load(weights + i);
    if (!any(values >= floor)) continue;
    const auto ids = bits_as<Words>(lane_numbers() + i);
    const Ints noise = bits_as<Ints>(noise_for(ids, noise_key));
    const Ints hopeful =
        (values >= floor) & (values >= __builtin_convertvector(noise, Floats) * bar);
    if (!any(hopeful)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (hopeful[lane] == 0) continue;
      const double speed = values[lane] / -__builtin_log1p(-(noise[lane] + 0.5) * 0x1p-31);
      if (speed > best_speed) {
        winner = i + lane;
        best_speed = speed;
        bar = static_cast<float>(speed * 0.999 * 0x1p-31);
      }
    }
  }
  return winner;
}

}  // namespace
}  // namespace reasoning_core::cpu
