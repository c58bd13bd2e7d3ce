#include "model/random_tensors.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "base/hash.h"

namespace reasoning_core {
namespace {

// Cuts `value`, which is small and finite, down to `dtype`.
std::uint32_t truncated_bits(float value, DType dtype) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (dtype == DType::kF32) return bits;
  if (dtype == DType::kBf16) return bits >> 16;
  return ((bits >> 16) & 0x8000U) |
         (std::bit_cast<std::uint32_t>(std::abs(value) * 0x1p-112F) >> 13);
}

}  // namespace

Tensor RandomTensors::get(const std::string& name, const std::vector<int>& shape) const {
  std::uint64_t key = seed_;
  for (const char c : name) key = hash_step(key, static_cast<unsigned char>(c));
  const bool matrix = shape.size() == 2;
  const float centre = matrix ? 0 : 1;
  const float reach = matrix ? std::sqrt(3 / static_cast<float>(shape.back())) : 0.5F;
  const auto read = [=, dtype = dtype_](std::uint64_t offset, std::size_t bytes, void* out) {
    const std::size_t width = dtype_bytes(dtype);
    for (std::size_t at = 0; at < bytes; at += width) {
      const auto draw = static_cast<std::int32_t>(hash_step(key, offset + at));
      const std::uint32_t bits =
          truncated_bits(centre + reach * static_cast<float>(draw) * 0x1p-31F, dtype);
      std::memcpy(static_cast<char*>(out) + at, &bits, width);
    }
  };
  return {dtype_, matrix ? shape.front() : 1, shape.back(), read};
}

}  // namespace reasoning_core
