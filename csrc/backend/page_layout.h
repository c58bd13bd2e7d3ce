// The one table that says where each layer's share of a page lies within the slots.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "backend/attention_plan.h"
#include "backend/backend.h"
#include "backend/recurrent_layout.h"
#include "base/numeric.h"
#include "model/spec.h"

namespace reasoning_core {

// A page's KV takes one slot, in which the layers' shares follow one another, and so do the KV
// heads within a share. How one head's keys and values are arranged is the device's choice, so the
// device gives a head's size. The page's two parts are cut into slots of the same size.
class PageLayout {
 public:
  static constexpr int kInKv = -1;

  // A layer without attention has no heads here.
  struct Share {
    // The share is in this slot of the recent part, or else in the KV's slot.
    int recent_slot = kInKv;
    std::size_t offset = 0;
    std::size_t head_bytes = 0;
    // This is 0 for a layer that reads the share of another.
    int kv_heads = 0;
    // This is an index into views().
    int view = 0;

    std::size_t bytes() const { return head_bytes * kv_heads; }
    std::size_t kv_bytes() const { return recent_slot == kInKv ? bytes() : 0; }
  };

  PageLayout(const ModelSpec& spec,
             const std::function<std::size_t(const AttentionSpec&)>& head_bytes);

  const Share& operator[](int layer) const { return shares_[layer]; }
  const RecurrentLayout& recurrent(int layer) const { return recurrent_[layer]; }
  int layers() const { return count_of(shares_); }
  std::size_t page_bytes() const { return page_bytes_; }
  const PartSizes& parts() const { return parts_; }
  // Layers with the same view share a step's attention plan.
  const std::vector<AttentionView>& views() const { return views_; }

 private:
  void place_kv(const ModelSpec& spec);
  void place_parts(const ModelSpec& spec);
  void assign_views(const ModelSpec& spec);

  std::vector<Share> shares_;
  std::vector<RecurrentLayout> recurrent_;
  std::vector<AttentionView> views_;
  std::size_t page_bytes_ = 0;
  PartSizes parts_;
};

}  // namespace reasoning_core
