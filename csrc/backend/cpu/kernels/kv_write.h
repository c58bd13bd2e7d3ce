// Rounds one position's key and value, and stores them in HeadShape's layout.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/simd.h"

namespace reasoning_core::cpu {
namespace {

// Returns the vector at `dim`, with zeros beyond the head's end.
RC_INLINE Floats load_head(const float* head, int dim, int head_dim) {
  if (dim + kLanes <= head_dim) return load(head + dim);
  Floats values{};
  for (int lane = 0; dim + lane < head_dim; ++lane) values[lane] = head[dim + lane];
  return values;
}

struct ToHalves {
  RC_INLINE Halves operator()(Floats values) const { return narrow(values); }
};

RC_INLINE bool fits_halves(const float* head, int head_dim) {
  Ints beyond{};
  for (int dim = 0; dim < head_dim; dim += kLanes)
    beyond |= ~fits_half(load_head(head, dim, head_dim));
  return !any(beyond);
}

struct ToBytes {
  ToBytes(const float* head, int head_dim) {
    Floats peak{};
    // This becomes NaN if any value is not finite, and the scale then passes that on.
    Floats poison{};
    for (int dim = 0; dim < head_dim; dim += kLanes) {
      const Floats values = load_head(head, dim, head_dim);
      peak = max(peak, max(values, -values));
      poison += values * 0;
    }
    scale = (max_lane(peak) + sum_lanes(poison) + 1e-30F) / 127;
  }

  RC_INLINE Bytes operator()(Floats values) const {
    return __builtin_convertvector(bits_as<Ints>(values * (1 / scale) + kToWhole), Bytes);
  }

  float scale;
};

constexpr std::uint16_t kHalfNotANumber = 0x7e00;

// Stores `size` dimensions as one position of a matrix of keys.
template <class Element, class Round>
RC_INLINE void store_key(const float* key, int size, const Round& round, int offset,
                         Element* keys) {
  for (int dim = 0; dim < size; dim += kLanes) {
    const auto rounded = round(load_head(key, dim, size));
    for (int lane = 0; lane < min(kLanes, size - dim); ++lane) {
      keys[(dim + lane) * kPageTokens + offset] = rounded[lane];
    }
  }
}

template <class Element, class Round>
RC_INLINE void store_kv(const HeadShape& shape, const float* key, const Round& round_key,
                        const float* value, const Round& round_value, int offset, Element* keys) {
  store_key(key, shape.head_dim, round_key, offset, keys);
  Element* values = keys + (shape.head_dim + offset) * kPageTokens;
  for (int dim = 0; dim < shape.padded_dim; dim += kLanes) {
    const int within = dim % kPageTokens;
    store(values + (dim - within) * kPageTokens + within,
          round_value(load_head(value, dim, shape.head_dim)));
  }
}

void write_kv(const HeadShape& shape, const float* key, const float* value, int offset,
              std::byte* head) {
  if (shape.format == KvFormat::kF16) {
    auto* halves = reinterpret_cast<std::uint16_t*>(head);
    store_kv(shape, key, ToHalves{}, value, ToHalves{}, offset, halves);
    // A NaN in the value fails the run of each query that reads this page up to this position or
    // beyond.
    if (!fits_halves(key, shape.head_dim) || !fits_halves(value, shape.head_dim))
      halves[(shape.head_dim + offset) * kPageTokens] = kHalfNotANumber;
    return;
  }
  const ToBytes round_key(key, shape.head_dim);
  const ToBytes round_value(value, shape.head_dim);
  store_kv(shape, key, round_key, value, round_value, offset, reinterpret_cast<std::int8_t*>(head));
  auto* scales = reinterpret_cast<float*>(head + (shape.head_dim + shape.padded_dim) * kPageTokens);
  scales[offset] = round_key.scale;
  scales[kPageTokens + offset] = round_value.scale;
}

// The latents' padding is never written. It reaches only dimensions of a state that nothing reads.
void write_latent(const HeadShape& shape, const float* latent, int offset, std::byte* head) {
  const bool int8 = shape.format == KvFormat::kInt8;
  auto* rotary =
      reinterpret_cast<std::uint16_t*>(head + shape.padded_dim * kPageTokens * (int8 ? 1 : 2));
  store_key(latent + shape.value_dim, shape.rotary_dim, ToHalves{}, offset, rotary);
  if (!fits_halves(latent, shape.head_dim)) rotary[offset] = kHalfNotANumber;
  if (!int8) {
    store_key(latent, shape.value_dim, ToHalves{}, offset, reinterpret_cast<std::uint16_t*>(head));
    return;
  }
  const ToBytes round(latent, shape.value_dim);
  store_key(latent, shape.value_dim, round, offset, reinterpret_cast<std::int8_t*>(head));
  reinterpret_cast<float*>(rotary + shape.rotary_dim * kPageTokens)[offset] = round.scale;
}

}  // namespace
}  // namespace reasoning_core::cpu
