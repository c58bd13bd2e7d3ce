// The search works on four outputs at once, one in each lane of a vector. It uses only operations
// that round alike on every processor, so a checkpoint gives the same codes everywhere.
#include "backend/scale_search.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

constexpr int kSideBySide = 4;
using Lanes = float __attribute__((vector_size(4 * kSideBySide)));
using LaneBits = std::uint32_t __attribute__((vector_size(4 * kSideBySide)));
using Group = std::array<Lanes, kScaleGroup>;

Lanes all(float value) { return value - Lanes{}; }
#if defined(__SSE__)
// These compute the same as the two below, for which GCC takes four instructions if b is a
// constant.
Lanes lesser(Lanes a, Lanes b) { return __builtin_ia32_minps(a, b); }
Lanes greater(Lanes a, Lanes b) { return __builtin_ia32_maxps(a, b); }
#else
Lanes lesser(Lanes a, Lanes b) { return a < b ? a : b; }
Lanes greater(Lanes a, Lanes b) { return a > b ? a : b; }
#endif

// Adding this to a small number rounds it to a whole one, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23F;
Lanes nearest(Lanes value, float least, float most) {
  return lesser(greater(value, all(least)), all(most)) + kRounder - kRounder;
}

// Rounds a positive scale to the nearest float16 that has only so many bits of mantissa.
Lanes nearest_scale(Lanes scale, int mantissa_bits) {
  const int dropped = 23 - mantissa_bits;
  const auto bits = std::bit_cast<LaneBits>(lesser(greater(scale, all(0x1p-14F)), all(1.96875F)));
  return std::bit_cast<Lanes>((bits + (1U << (dropped - 1))) >> dropped << dropped);
}

struct Fit {
  Lanes scale{}, zero{};
  Lanes error = all(std::numeric_limits<float>::infinity());

  void keep_better(const Fit& other) {
    const auto better = other.error < error;
    *this = {better ? other.scale : scale, better ? other.zero : zero, lesser(other.error, error)};
  }
};

// A slightly coarser scale often suits a group's weights better by chance, so a few are tried.
Fit fit_symmetric(const Group& weights) {
  constexpr int kTrials = 6;
  Lanes peak{};
  for (const Lanes weight : weights) peak = greater(peak, greater(weight, -weight));
  Fit best;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Lanes scale = nearest_scale(peak / (127.2F - static_cast<float>(trial)), 10);
    const Lanes inverse = 1 / scale;
    std::array<Lanes, 2> squares{};
    for (int i = 0; i < kScaleGroup; ++i) {
      const Lanes level = weights[i] * inverse;
      const Lanes miss = level - (level + kRounder - kRounder);
      squares[i % 2] += miss * miss;
    }
    best.keep_better({scale, all(128), (squares[0] + squares[1]) * scale * scale});
  }
  return best;
}

// Each trial spreads the codes over a little more or less than the weights' range. The scale and
// the zero that best suit the codes which result are then found by least squares.
Fit fit_with_zero(const Group& weights, Codes codes) {
  constexpr int kTrials = 8;
  const auto top = static_cast<float>((1 << code_bits(codes)) - 1);
  const float step = packed_zero_step(codes);
  // The range includes 0, since the zero has to lie among the codes.
  Lanes low{}, high{}, total{};
  for (const Lanes weight : weights) {
    low = lesser(low, weight);
    high = greater(high, weight);
    total += weight;
  }
  const Lanes mean = total / kScaleGroup;
  Fit best;
  for (int trial = 0; trial < kTrials; ++trial) {
    const float spread = top - 0.6F + 1.8F * static_cast<float>(trial) / (kTrials - 1);
    const Lanes inverse = spread / (high - low + 0x1p-20F);
    const Lanes shift = top / 2 + (trial % 2 == 0 ? 0.2F : -0.2F) - (low + high) / 2 * inverse;
    Lanes sum{}, squares{}, products{};
    for (const Lanes weight : weights) {
      const Lanes level = nearest(weight * inverse + shift, 0, top);
      sum += level;
      squares += level * level;
      products += level * weight;
    }
    const Lanes mean_level = sum / kScaleGroup;
    const Lanes variance = squares - sum * mean_level;
    const Lanes covariance = products - sum * mean;
    const Lanes scale = nearest_scale(variance > 0 ? covariance / variance : 1 / inverse, 5);
    const Lanes zero = nearest((mean_level - mean / scale) / step, 0, kPackedZeroMask) * step;
    // This leaves out the weights' own variance, which is the same in every trial.
    const Lanes bias = scale * (mean_level - zero) - mean;
    best.keep_better(
        {scale, zero, scale * (scale * variance - 2 * covariance) + kScaleGroup * bias * bias});
  }
  return best;
}

void store_group(const Group& weights, const Fit& fit, WeightFormat format, int group,
                 std::span<EncodedOutput> outputs) {
  const auto top = static_cast<float>((1 << code_bits(format.codes)) - 1);
  const Lanes inverse = 1 / fit.scale;
  // Each lane gathers four codes into a word.
  std::array<LaneBits, kScaleGroup / 4> words{};
  for (int i = 0; i < kScaleGroup; ++i) {
    const Lanes level = nearest(weights[i] * inverse + fit.zero, 0, top);
    words[i / 4] |= (std::bit_cast<LaneBits>(level + kRounder) & 0xffU) << (i % 4 * 8);
  }
  for (int lane = 0; lane < count_of(outputs); ++lane) {
    std::uint8_t* codes = &outputs[lane].codes[group * kScaleGroup];
    for (std::size_t i = 0; i < words.size(); ++i) {
      const std::uint32_t word = words[i][lane];
      std::memcpy(codes + 4 * i, &word, sizeof word);
    }
    std::uint16_t bits = float_to_f16(fit.scale[lane]);
    if (format.scales == Scales::kPacked) {
      bits = bits << kPackedScaleShift |
             static_cast<int>(fit.zero[lane] / packed_zero_step(format.codes));
    }
    outputs[lane].scales[group] = bits;
  }
}

// Returns a factor that keeps every scale of the output below 2, or NaN if a weight is not finite.
float factor_for(std::span<const float> weights, Codes codes) {
  std::int32_t peak = 0;  // Magnitudes order as their bits do, with NaN on top.
  for (const float weight : weights)
    peak = std::max(peak, std::bit_cast<std::int32_t>(weight) & 0x7fffffff);
  if (peak >= 0x7f800000) return std::numeric_limits<float>::quiet_NaN();
  return std::bit_cast<float>(peak) / static_cast<float>(usual_zero(codes)) + 1e-30F;
}

void round_side_by_side(std::span<const float> weights, int inputs, WeightFormat format,
                        std::span<EncodedOutput> outputs) {
  const int groups = ceil_div(inputs, kScaleGroup);
  std::array<const float*, kSideBySide> rows{};
  Lanes inverse{};
  for (int lane = 0; lane < kSideBySide; ++lane) {
    const int own = std::min(lane, count_of(outputs) - 1);
    rows[lane] = &weights[std::size_t{1} * own * inputs];
    EncodedOutput& output = outputs[own];
    output.codes.resize(groups * kScaleGroup);
    output.scales.resize(groups);
    output.factor = factor_for({rows[lane], rows[lane] + inputs}, format.codes);
    inverse[lane] = 1 / output.factor;
  }
  for (int group = 0; group < groups; ++group) {
    Group values{};
    for (int i = 0, k = group * kScaleGroup; i < kScaleGroup && k < inputs; ++i, ++k)
      values[i] = Lanes{rows[0][k], rows[1][k], rows[2][k], rows[3][k]} * inverse;
    const Fit fit = format.scales == Scales::kPacked ? fit_with_zero(values, format.codes)
                                                     : fit_symmetric(values);
    store_group(values, fit, format, group, outputs);
  }
}

}  // namespace

void round_weights(std::span<const float> weights, int inputs, WeightFormat format,
                   std::span<EncodedOutput> outputs) {
  for (std::size_t first = 0; first < outputs.size(); first += kSideBySide) {
    const std::size_t count = std::min<std::size_t>(kSideBySide, outputs.size() - first);
    round_side_by_side(weights.subspan(first * inputs), inputs, format,
                       outputs.subspan(first, count));
  }
}

}  // namespace reasoning_core
