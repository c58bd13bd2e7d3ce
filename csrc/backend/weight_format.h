// How a backend keeps a matrix in memory. A weight is a code in some format, and in a quantised
// format the code is multiplied by a scale that it shares with its neighbours. Where the codes and
// the scales lie is each device's own affair.
#pragma once

#include <cstddef>
#include <cstdint>

namespace reasoning_core {

// It is 32 bits wide so that CUDA's kernel arguments, which are compared as bytes, have no padding.
enum class WeightFormat : std::int32_t { kBf16, kF16, kF32, kInt8 };

// In a quantised format, this many consecutive inputs of one output share a scale.
constexpr int kScaleGroup = 32;

struct FormatSizes {
  int code_bits;
  // This is 0 for a format whose codes are the weights themselves.
  int scale_bytes;
};

constexpr FormatSizes sizes_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::kF32:
      return {.code_bits = 32, .scale_bytes = 0};
    case WeightFormat::kInt8:
      return {.code_bits = 8, .scale_bytes = 2};
    case WeightFormat::kBf16:
    case WeightFormat::kF16:
      break;
  }
  return {.code_bits = 16, .scale_bytes = 0};
}

// Returns the bytes that one output's codes and scales take, for so many inputs.
constexpr std::size_t bytes_for_output(WeightFormat format, int inputs) {
  const FormatSizes sizes = sizes_of(format);
  const std::size_t count = inputs;
  return count * sizes.code_bits / 8 + (count + kScaleGroup - 1) / kScaleGroup * sizes.scale_bytes;
}

// How a backend keeps keys and values. In kInt8, each head has a scale for each position.
enum class KvFormat : std::int16_t { kF16, kInt8 };

}  // namespace reasoning_core
