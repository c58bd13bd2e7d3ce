// The rounding of weights to int8, which is the same for every backend.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

namespace reasoning_core {

// Returns the group's scale in bf16, rounded up so that no weight exceeds 127 times it. If a weight
// is not finite, neither is the scale.
inline std::uint16_t group_scale(std::span<const float> weights) {
  std::uint32_t peak = 0;  // Magnitudes order as their bits do, with NaN on top.
  for (const float weight : weights) {
    peak = std::max(peak, std::bit_cast<std::uint32_t>(weight) & 0x7fffffffU);
  }
  const float scale = std::bit_cast<float>(std::min(peak, 0x7f800000U)) / 127 + 1e-30F;
  return (std::bit_cast<std::uint32_t>(scale) + 0xffffU) >> 16;
}

inline std::int8_t nearest_int8(float value) {
  // Adding this rounds to a whole number, and leaves it in the low bits.
  return static_cast<std::int8_t>(std::bit_cast<std::uint32_t>(value + 0x1.8p23F));
}

}  // namespace reasoning_core
