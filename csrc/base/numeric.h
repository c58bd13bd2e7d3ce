// This header has small integer helpers, and scalar conversions for the 16-bit float formats.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace reasoning_core {

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Returns a container's size as an int.
template <class Container>
int count_of(const Container& items) {
  return static_cast<int>(items.size());
}

inline float bf16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

// Converts a finite number to bfloat16, rounding to nearest with ties to even.
inline std::uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
}

inline float f16_to_float(std::uint16_t bits) {
  const std::uint32_t shifted = (bits & 0x7fffU) << 13;
  const bool finite = (bits & 0x7c00U) != 0x7c00U;
  // Multiplying by 2^112 changes the exponent's bias from 15 to 127, and is correct for subnormals
  // too.
  const float magnitude = finite ? std::bit_cast<float>(shifted) * 0x1p112F
                                 : std::bit_cast<float>(shifted | 0x7f800000U);
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

// Converts to float16, rounding to nearest with ties to even. The function has no branches, so that
// loops over it vectorise.
inline std::uint16_t float_to_f16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  // The last bit of a float near 0.5 is worth 2^-24, as is that of a subnormal float16. So adding
  // 0.5 rounds the value and leaves the subnormal's bits at the low end of the sum.
  const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::abs(value) + 0.5F) & 0x7ffU;
  const std::uint32_t normal = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
  const std::uint32_t not_finite = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  const std::uint32_t finite = magnitude < 113U << 23 ? subnormal : normal;
  return (magnitude < 143U << 23 ? finite : not_finite) | (bits >> 16 & 0x8000U);
}

}  // namespace reasoning_core
