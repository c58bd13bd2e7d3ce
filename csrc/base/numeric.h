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

template <class Container>
int count_of(const Container& items) {
  return static_cast<int>(items.size());
}

inline float bf16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

inline float f16_to_float(std::uint16_t bits) {
  const std::uint32_t shifted = (bits & 0x7fffU) << 13;
  const bool finite = (bits & 0x7c00U) != 0x7c00U;
  // The product moves the exponent's bias from 15 to 127, and is right for subnormals too.
  const float magnitude = finite ? std::bit_cast<float>(shifted) * 0x1p112F
                                 : std::bit_cast<float>(shifted | 0x7f800000U);
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

}  // namespace reasoning_core
