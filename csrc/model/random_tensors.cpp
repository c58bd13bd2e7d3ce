#include "model/random_tensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/hash.h"
#include "base/numeric.h"
#include "model/quantised_matrix.h"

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

// Returns a scale that the scheme could have stored, and that is near `wanted`.
float random_scale(const Scheme& scheme, float wanted, std::uint64_t draw) {
  if (scheme.codes != CodeType::kFp4)
    return bf16_to_float(
        truncated_bits(wanted * (0.5F + static_cast<float>(draw % 256) / 256), DType::kBf16));
  if (scheme.block_inputs == 16) return fp8_to_float(0x30 + draw % 12);
  return std::ldexp(1.0F, std::ilogb(wanted) + static_cast<int>(draw % 2));
}

QuantisedMatrix random_matrix(std::uint64_t key, const Scheme& scheme, int inputs) {
  // These are the root mean squares of the levels that are drawn below.
  constexpr float kLevelSizes[] = {4.6F, 74, 2.9F, 100};
  const float usual =
      1 / (kLevelSizes[static_cast<int>(scheme.codes)] * std::sqrt(static_cast<float>(inputs)));
  const int group =
      scheme.block_inputs == Scheme::kWhole ? inputs : std::min(inputs, scheme.block_inputs);
  const bool nvfp4 = scheme.codes == CodeType::kFp4 && scheme.block_inputs == 16;
  QuantisedMatrix matrix{scheme.codes, group, scheme.has_zeros, nvfp4 ? usual : 1};
  if (scheme.codes <= CodeType::kInt8 && hash_step(key, 1) % 3 == 0) {
    matrix.order.resize(inputs);
    std::iota(matrix.order.begin(), matrix.order.end(), 0);
    std::ranges::sort(matrix.order, {}, [&](int input) { return hash_step(key, input); });
  }
  matrix.read = [=](int first, int count) {
    const int codes = scheme.codes == CodeType::kInt4 || scheme.codes == CodeType::kFp4 ? 16 : 256;
    QuantisedRows rows;
    for (int row = first; row < first + count; ++row) {
      for (int i = 0; i < inputs; ++i) {
        const std::uint64_t draw = hash_step(hash_step(key, row), i);
        const bool is_nan = scheme.codes == CodeType::kFp8 && draw % 128 == 127;
        rows.codes.push_back(is_nan ? 0 : draw % codes);
        if (i % group != 0) continue;
        rows.scales.push_back(random_scale(scheme, usual, draw >> 8));
        if (scheme.has_zeros) rows.zeros.push_back(codes / 2 - 2 + (draw >> 32) % 4);
      }
    }
    return rows;
  };
  matrix.settings = {static_cast<int>(key)};
  return matrix;
}

// A recurrent layer needs two exceptions. With rates of decay around e it would forget each token
// at once, and with a convolution of one sign all its values would be alike.
float centre_of_vector(const std::string& name) {
  if (name.ends_with("A_log")) return -4;
  return name.find("conv1d") == std::string::npos ? 1 : 0;
}

}  // namespace

Tensor RandomTensors::get(const std::string& name, const std::vector<int>& shape) const {
  std::uint64_t key = seed_;
  for (const char c : name) key = hash_step(key, static_cast<unsigned char>(c));
  const bool matrix = shape.size() == 2;
  if (matrix && !schemes_.empty()) {
    const Scheme& scheme = schemes_[key % schemes_.size()];
    return as_tensor(random_matrix(key, scheme, shape.back()), shape.front(), shape.back());
  }
  const float centre = matrix ? 0 : centre_of_vector(name);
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
