// Rounds weights to integers, with the scales that leave the least squared error. The search has
// one output in each lane of a vector. It uses only operations that round alike on every processor,
// so a checkpoint gives the same codes everywhere.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/simd.h"

namespace reasoning_core::cpu {
namespace {

using WeightGroup = Floats[kScaleGroup];

// This is min(), without the negations that it would take.
RC_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }

RC_INLINE Floats nearest_level(Floats value, float most) {
  return lesser(max(value, splat(0)), splat(most)) + kToWhole - kToWhole;
}

// Rounds a positive scale to the nearest float16 that has only so many bits of mantissa.
RC_INLINE Floats nearest_scale(Floats scale, int mantissa_bits) {
  const int dropped = 23 - mantissa_bits;
  const auto bits = bits_as<Words>(lesser(max(scale, splat(0x1p-14F)), splat(1.96875F)));
  return bits_as<Floats>((bits + (1U << (dropped - 1))) >> dropped << dropped);
}

struct Fit {
  Floats scale{}, zero{};
  Floats error = splat(kInfinity);

  RC_INLINE void keep_better(const Fit& other) {
    const auto better = other.error < error;
    *this = {better ? other.scale : scale, better ? other.zero : zero, lesser(other.error, error)};
  }
};

// A slightly coarser scale often suits a group's weights better by chance, so a few are tried.
RC_INLINE Fit fit_symmetric(const WeightGroup& weights) {
  constexpr int kTrials = 6;
  Floats peak{};
  for (const Floats weight : weights) peak = max(peak, max(weight, -weight));
  Fit best;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Floats scale = nearest_scale(peak / (127.2F - static_cast<float>(trial)), 10);
    const Floats inverse = 1 / scale;
    Floats squares[2]{};
    RC_UNROLL for (int i = 0; i < kScaleGroup; ++i) {
      const Floats level = weights[i] * inverse;
      const Floats miss = level - (level + kToWhole - kToWhole);
      squares[i % 2] += miss * miss;
    }
    best.keep_better({scale, splat(128), (squares[0] + squares[1]) * scale * scale});
  }
  return best;
}

// Each trial spreads the codes over a little more or less than the weights' range. The scale and
// the zero that best suit the codes which result are then found by least squares.
RC_INLINE Fit fit_with_zero(const WeightGroup& weights, float top, float step) {
  constexpr int kTrials = 8;
  // The range includes 0, since the zero has to lie among the codes.
  Floats low{}, high{}, total{};
  for (const Floats weight : weights) {
    low = lesser(low, weight);
    high = max(high, weight);
    total += weight;
  }
  const Floats mean = total / kScaleGroup;
  Fit best;
  for (int trial = 0; trial < kTrials; ++trial) {
    const float spread = top - 0.6F + 1.8F * static_cast<float>(trial) / (kTrials - 1);
    const Floats inverse = spread / (high - low + 0x1p-20F);
    const Floats shift = top / 2 + (trial % 2 == 0 ? 0.2F : -0.2F) - (low + high) / 2 * inverse;
    Floats sum{}, squares{}, products{};
    for (const Floats weight : weights) {
      const Floats level = nearest_level(weight * inverse + shift, top);
      sum += level;
      squares += level * level;
      products += level * weight;
    }
    const Floats mean_level = sum / kScaleGroup;
    const Floats variance = squares - sum * mean_level;
    const Floats covariance = products - sum * mean;
    const Floats scale = nearest_scale(variance > 0 ? covariance / variance : 1 / inverse, 5);
    const Floats zero = nearest_level((mean_level - mean / scale) / step, kPackedZeroMask) * step;
    // This leaves out the weights' own variance, which is the same in every trial.
    const Floats bias = scale * (mean_level - zero) - mean;
    best.keep_better(
        {scale, zero, scale * (scale * variance - 2 * covariance) + kScaleGroup * bias * bias});
  }
  return best;
}

RC_INLINE void store_group(const Rounding& job, const WeightGroup& weights, const Fit& fit,
                           int group) {
  const Floats inverse = 1 / fit.scale;
  // Each lane gathers four codes into a word.
  Words words[kScaleGroup / 4]{};
  for (int i = 0; i < kScaleGroup; ++i) {
    const Floats level = nearest_level(weights[i] * inverse + fit.zero, job.top_code);
    words[i / 4] |= (bits_as<Words>(level + kToWhole) & 0xffU) << (i % 4 * 8);
  }
  auto scales = __builtin_convertvector(narrow(fit.scale), Words);
  if (job.zero_step != 0) {
    const auto steps = bits_as<Words>(fit.zero / job.zero_step + kToWhole);
    scales = scales << kPackedScaleShift | (steps & kPackedZeroMask);
  }
  for (int lane = 0; lane < job.count; ++lane) {
    const RoundedOutput& output = job.outputs[lane];
    for (int i = 0; i < kScaleGroup / 4; ++i)
      store<std::uint32_t>(output.codes + group * kScaleGroup + 4 * i, words[i][lane]);
    output.scales[group] = scales[lane];
  }
}

// Returns a factor that keeps every scale of the output below 2, or NaN if a weight is not finite.
RC_INLINE float factor_for(const float* weights, int inputs, float top_code) {
  int peak = 0;  // Magnitudes order as their bits do, with NaN on top.
  for (int k = 0; k < inputs; ++k) peak = max(peak, bits_as<int>(weights[k]) & 0x7fffffff);
  if (peak >= 0x7f800000) return __builtin_nanf("");
  return bits_as<float>(peak) / ((top_code + 1) / 2) + 1e-30F;
}

void round_weights(const Rounding& job) {
  Floats inverse{};
  for (int lane = 0; lane < job.count; ++lane) {
    const RoundedOutput& output = job.outputs[lane];
    *output.factor = factor_for(output.weights, job.inputs, job.top_code);
    inverse[lane] = 1 / *output.factor;
  }
  float gathered[kScaleGroup][kLanes]{};
  for (int first = 0; first < job.inputs; first += kScaleGroup) {
    const int size = min(kScaleGroup, job.inputs - first);
    for (int lane = 0; lane < job.count; ++lane) {
      const float* from = job.outputs[lane].weights + first;
      RC_UNROLL for (int i = 0; i < size; ++i) gathered[i][lane] = from[i];
    }
    WeightGroup weights;
    for (int i = 0; i < kScaleGroup; ++i)
      weights[i] = i < size ? load(gathered[i]) * inverse : Floats{};
    const Fit fit = job.zero_step != 0 ? fit_with_zero(weights, job.top_code, job.zero_step)
                                       : fit_symmetric(weights);
    store_group(job, weights, fit, first / kScaleGroup);
  }
}

}  // namespace
}  // namespace reasoning_core::cpu
