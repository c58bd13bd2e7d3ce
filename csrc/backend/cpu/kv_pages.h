#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/page_layout.h"
#include "base/memory.h"
#include "base/numeric.h"

namespace reasoning_core::cpu {

inline HeadShape latent_shape(const AttentionSpec& spec, KvFormat format) {
  // This many queries repay the transposing of a page.
  constexpr int kLargestGroup = 32;
  int group = std::min(spec.heads, kLargestGroup);
  while (spec.heads % group != 0) --group;
  const int padded = round_up(spec.latent_dim, kPageTokens);
  const int rotary = spec.head_dim - spec.latent_dim;
  const std::size_t latent_bytes = format == KvFormat::kInt8 ? padded + sizeof(float) : 2 * padded;
  return {.head_dim = spec.head_dim,
          .value_dim = spec.latent_dim,
          .padded_dim = padded,
          .rotary_dim = rotary,
          .group = group,
          .kv_heads = spec.heads / group,
          .format = format,
          .bytes = (latent_bytes + 2 * rotary) * kPageTokens,
          .step = 0};
}

inline HeadShape head_shape(const AttentionSpec& spec, KvFormat format) {
  if (spec.latent_dim > 0) return latent_shape(spec, format);
  const int padded = round_up(spec.head_dim, kPageTokens);
  const std::size_t elements = spec.head_dim + padded;
  const std::size_t position_bytes =
      format == KvFormat::kInt8 ? elements + 2 * sizeof(float) : 2 * elements;
  return {.head_dim = spec.head_dim,
          .value_dim = spec.head_dim,
          .padded_dim = padded,
          .rotary_dim = 0,
          .group = spec.group_size(),
          .kv_heads = spec.kv_heads,
          .format = format,
          .bytes = position_bytes * kPageTokens,
          .step = position_bytes * kPageTokens};
}

inline PageLayout page_layout(const ModelSpec& spec, KvFormat format) {
  return {spec, [=](const AttentionSpec& layer) { return head_shape(layer, format).bytes; }};
}

// The memory of the pool, which is an array of slots that each hold one page's KV.
class KvPages {
 public:
  KvPages(const ModelSpec& spec, KvFormat format, int slots)
      : layout_(page_layout(spec, format)), slots_(slots), memory_(page_bytes() * slots) {
    for (const LayerSpec& layer : spec.layers)
      shapes_.push_back(layer.attention() ? head_shape(*layer.attention(), format) : HeadShape{});
  }

  const PageLayout& layout() const { return layout_; }
  const HeadShape& shape(int layer) const { return shapes_[layer]; }
  std::size_t page_bytes() const { return layout_.page_bytes(); }
  int slots() const { return slots_; }

  void discard() const { memory_.discard(); }

  std::byte* page(Slot slot) const { return memory_.data() + slot * page_bytes(); }
  std::byte* head(Slot slot, int layer, int kv_head) const {
    return page(slot) + layout_[layer].offset + kv_head * shapes_[layer].step;
  }

 private:
  PageLayout layout_;
  std::vector<HeadShape> shapes_;  // [layer]
  int slots_;
  Mapping memory_;
};

}  // namespace reasoning_core::cpu
