#pragma once

#include <optional>
#include <vector>

#include <bit>

#include "backend/cuda/layout.h"
#include "backend/cuda/runtime.h"
#include "backend/page_layout.h"

namespace reasoning_core::cuda {

inline int padded_dim(const AttentionSpec& spec) {
  if (spec.latent_dim > 0) return spec.latent_dim <= 256 ? 256 : kLargestLatent;
  return std::max(64, static_cast<int>(std::bit_ceil<unsigned>(spec.head_dim)));
}
inline int padded_query_dim(const AttentionSpec& spec) {
  return padded_dim(spec) + (spec.latent_dim > 0 ? kPaddedRotary : 0);
}
inline Heads heads_of(const AttentionSpec& spec) {
  return {.queries = spec.heads, .kv = spec.kv_heads, .dim = spec.value_dim()};
}

// The memory of the pool, on the GPU and on the host. It is never cleared, since no kernel reads a
// position that was not written.
class KvPages {
 public:
  KvPages(const ModelSpec& spec, KvFormat format)
      : format_(format), layout_(spec, [=](const AttentionSpec& attention) {
          return (attention.latent_dim > 0 ? latent_bytes : head_bytes)(padded_dim(attention),
                                                                        format);
        }) {
    for (const LayerSpec& layer : spec.layers)
      shapes_.push_back(
          {layer.attention() ? padded_dim(*layer.attention()) : 0, layer.latent() != nullptr});
  }

  void allocate(int slots) {
    memory_.grow_to(page_bytes() * slots);
    slots_ = slots;
  }
  // The slots on the GPU keep their numbers, and must be allocated again before they are used.
  void release() { memory_ = {}; }
  // Returns false if so much cannot be pinned.
  [[nodiscard]] bool allocate_on_host(int slots, std::optional<int> numa_node) {
    return host_.allocate(page_bytes() * slots, numa_node);
  }

  KvFormat format() const { return format_; }
  const PageLayout& layout() const { return layout_; }
  std::size_t page_bytes() const { return layout_.page_bytes(); }
  // This counts the slots on the GPU. Those on the host are numbered after them.
  int slots() const { return slots_; }
  // A layer whose share is in the recent parts needs the step's part slots, on the GPU.
  LayerPages layer(int index, List<Slot> part_slots = {}) const {
    const PageLayout::Share& share = layout_[index];
    const bool is_recent = share.recent_slot != PageLayout::kInKv;
    LayerPages pages = whole_slots(is_recent ? part_slots : List<Slot>{});
    pages.part = is_recent ? share.recent_slot : 0;
    pages.data += share.offset;
    if (pages.host_data) pages.host_data += share.offset;
    pages.padded_dim = static_cast<std::int16_t>(shapes_[index].padded_dim);
    pages.is_latent = shapes_[index].is_latent ? 1 : 0;
    return pages;
  }

  // This view has each slot from its start, as if it held heads of any one size.
  LayerPages whole_slots(List<Slot> part_slots = {}) const {
    return {.data = memory_.data(),
            .host_data = host_.on_gpu(),
            .page_bytes = page_bytes(),
            .device_slots = slots(),
            .padded_dim = kLargestNarrowHead,
            .format = format_,
            .part_slots = part_slots};
  }

  std::byte* device_address(Slot slot) const { return memory_.data() + slot * page_bytes(); }
  std::byte* host_address(Slot slot) const {
    return slot < slots() ? nullptr : host_.data() + (slot - slots()) * page_bytes();
  }

 private:
  struct Shape {
    int padded_dim;
    bool is_latent;
  };

  KvFormat format_;
  PageLayout layout_;
  std::vector<Shape> shapes_;  // [layer]
  int slots_ = 0;
  DeviceMemory memory_;
  MappedMemory host_;
};

}  // namespace reasoning_core::cuda
