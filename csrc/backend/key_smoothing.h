// int8 KV has one scale for all the dimensions of a key, so a few huge ones would leave no
// precision for the rest. Models make such dimensions in two ways, and both are undone before
// rounding.
//
// - Qwen2's keys have huge biases. The bias, rotated to the key's position, is subtracted before
//   the key is stored, and attention adds it back. Both use the same table of rotations, so the
//   table's own rounding cancels.
// - Qwen3's key norms have huge weights. Those are divided by a power of two, and the query norm's
//   are multiplied by it, which changes no score.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "backend/weight_format.h"
#include "base/numeric.h"
#include "model/spec.h"

namespace reasoning_core {

// A norm comes after the bias, and leaves nothing fixed to subtract. No published model has such
// biases in heads beyond 128, and the GPU's kernel for those does not add one back.
inline bool subtracts_key_bias(const AttentionSpec& spec, KvFormat format) {
  return format == KvFormat::kInt8 && spec.qkv_bias && !spec.qk_norm && spec.head_dim <= 128;
}

// Gemma, which alone has a norm for the values, has even weights. Its layers also share their keys,
// which would need one divisor for all of them.
inline bool balances_key_norm(const AttentionSpec& spec, KvFormat format) {
  return format == KvFormat::kInt8 && spec.qk_norm && !spec.value_norm;
}

// Returns an entry of the table of rotations, as the float16 cosine and sine.
inline std::pair<std::uint16_t, std::uint16_t> rotation_at(const Rope& rope, int position,
                                                           int pair) {
  const float angle = static_cast<float>(position) * rope.frequencies[pair];
  return {float_to_f16(std::cos(angle) * rope.magnitude),
          float_to_f16(std::sin(angle) * rope.magnitude)};
}

// Brings the large weights of one head's key norm down to about the median. Dimensions that RoPE
// mixes get the same divisor. `query_norm` covers the heads that read this one.
inline void balance_head(const AttentionSpec& spec, std::span<float> query_norm,
                         std::span<float> key_norm) {
  // A larger divisor could take a query beyond the range of float16.
  constexpr float kLargestDivisor = 128;
  const int pairs = spec.rope ? count_of(spec.rope->frequencies) : 0;
  std::vector<float> sizes(key_norm.size());
  for (int i = 0; i < count_of(sizes); ++i) {
    const int partner = i < 2 * pairs ? (i + pairs) % (2 * pairs) : i;
    sizes[i] = std::fmax(0.0F, std::fmax(std::abs(key_norm[i]), std::abs(key_norm[partner])));
  }
  std::vector<float> sorted = sizes;
  std::ranges::sort(sorted);
  const float median = sorted[sorted.size() / 2];
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] <= median) continue;
    const float divisor =
        std::ldexp(1.0F, std::ilogb(std::fmin(sizes[i] / median, kLargestDivisor)));
    key_norm[i] /= divisor;
    for (std::size_t at = i; at < query_norm.size(); at += sizes.size()) query_norm[at] *= divisor;
  }
}

// The norms have weights either for one head, which all share, or for each head.
inline void balance_norms(const AttentionSpec& spec, std::span<float> query_norm,
                          std::span<float> key_norm) {
  const std::size_t heads = key_norm.size() / spec.head_dim;
  const std::size_t queries = query_norm.size() / heads;
  for (std::size_t head = 0; head < heads; ++head) {
    balance_head(spec, query_norm.subspan(head * queries, queries),
                 key_norm.subspan(head * spec.head_dim, spec.head_dim));
  }
}

}  // namespace reasoning_core
