#pragma once

#include <bit>
#include <vector>

#include "backend/cuda/layout.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/share.h"
#include "backend/page_layout.h"

namespace reasoning_core::cuda {

inline int padded_dim(const AttentionSpec& spec) {
  if (spec.latent_dim > 0) return spec.latent_dim <= 256 ? 256 : kLargestLatent;
  return std::max(64, static_cast<int>(std::bit_ceil<unsigned>(spec.head_dim)));
}
// The keys and their stored bias are both ordered by this number of pairs.
inline int rotated_pairs_of(const AttentionSpec& spec) {
  return spec.rope ? count_of(spec.rope->frequencies) : spec.head_dim / 2;
}
inline int padded_query_dim(const AttentionSpec& spec) {
  return padded_dim(spec) + (spec.latent_dim > 0 ? kPaddedRotary : 0);
}
inline Heads heads_of(const AttentionSpec& spec) {
  return {.queries = spec.heads, .kv = spec.kv_heads, .dim = spec.value_dim()};
}

// One shard's lanes of the pool, on its GPU and on the host; see lanes_of(). The memory is never
// cleared, since no kernel reads a position that was not written.
class KvPages {
 public:
  KvPages(const ModelSpec& whole, KvFormat format, Share share = {})
      : format_(format),
        lanes_(lanes_of(whole)),
        share_(whole.splits_pages() ? share : Share{}),
        layout_(with_share_of_heads(whole, lanes_), [=](const AttentionSpec& attention) {
          return (attention.latent_dim > 0 ? latent_bytes : head_bytes)(padded_dim(attention),
                                                                        format);
        }) {
    for (const LayerSpec& layer : whole.layers) {
      const AttentionSpec* attention = layer.attention();
      shapes_.push_back(attention ? Shape{padded_dim(*attention), attention->kv_heads / lanes_,
                                          layer.latent() != nullptr}
                                  : Shape{});
    }
  }

  void allocate(int slots) {
    memory_.grow_to(own_bytes() * slots);
    slots_ = slots;
  }
  // The slots on the GPU keep their numbers, and must be allocated again before they are used.
  void release() { memory_ = {}; }
  void use_host_pool(const MappedMemory& pool) {
    host_ = pool.data();
    host_on_gpu_ = pool.on_current_gpu();
  }

  KvFormat format() const { return format_; }
  // This is the layout of one lane.
  const PageLayout& layout() const { return layout_; }
  int own_lanes() const { return share_.size_of(lanes_); }
  // A slot on the host has a whole page, and one on the GPU has own_bytes() of it from
  // own_offset().
  std::size_t page_bytes() const { return lanes_ * layout_.page_bytes(); }
  std::size_t own_bytes() const { return own_lanes() * layout_.page_bytes(); }
  std::size_t own_offset() const { return share_.index * own_bytes(); }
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
    pages.heads_in_lane = shapes_[index].heads_in_lane;
    pages.is_latent = shapes_[index].is_latent ? 1 : 0;
    return pages;
  }

  // This view has each slot from its start, as if it held heads of any one size.
  LayerPages whole_slots(List<Slot> part_slots = {}) const {
    return {.data = memory_.data(),
            .host_data = host_on_gpu_ ? host_on_gpu_ + own_offset() : nullptr,
            .page_bytes = own_bytes(),
            .host_page_bytes = page_bytes(),
            .lane_bytes = static_cast<int>(layout_.page_bytes()),
            .device_slots = slots(),
            .padded_dim = kLargestNarrowHead,
            .format = format_,
            .part_slots = part_slots};
  }

  std::byte* device_address(Slot slot) const { return memory_.data() + slot * own_bytes(); }
  std::byte* host_address(Slot slot) const {
    return slot < slots() ? nullptr : host_ + (slot - slots()) * page_bytes();
  }

 private:
  struct Shape {
    int padded_dim = 0;
    int heads_in_lane = 1;
    bool is_latent = false;
  };

  KvFormat format_;
  int lanes_;
  Share share_;
  PageLayout layout_;
  std::vector<Shape> shapes_;  // [layer]
  int slots_ = 0;
  DeviceMemory memory_;
  std::byte* host_ = nullptr;
  std::byte* host_on_gpu_ = nullptr;
};

}  // namespace reasoning_core::cuda
