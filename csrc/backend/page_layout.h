// The one table that says where each layer's share of a page lies within a slot.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "backend/backend.h"
#include "base/numeric.h"
#include "model/spec.h"

namespace reasoning_core {

// The layers' shares follow one another in order, and so do the KV heads within a share. How one
// head's keys and values are arranged is the device's choice, so the device gives a head's size.
class PageLayout {
 public:
  // A layer that keeps nothing in the pages has no heads here.
  struct Share {
    std::size_t offset = 0;
    std::size_t head_bytes = 0;
    int kv_heads = 0;

    std::size_t bytes() const { return head_bytes * kv_heads; }
  };

  PageLayout(const ModelSpec& spec,
             const std::function<std::size_t(const AttentionSpec&)>& head_bytes) {
    std::size_t end = 0;
    for (const LayerSpec& layer : spec.layers) {
      Share& share = shares_.emplace_back(Share{.offset = end});
      if (const AttentionSpec* attention = layer.attention()) {
        share.head_bytes = head_bytes(*attention);
        share.kv_heads = attention->kv_heads;
      }
      end += share.bytes();
    }
    page_bytes_ = round_up(end, kPageAlignment);
  }

  const Share& operator[](int layer) const { return shares_[layer]; }
  int layers() const { return count_of(shares_); }
  std::size_t page_bytes() const { return page_bytes_; }

 private:
  std::vector<Share> shares_;
  std::size_t page_bytes_;
};

}  // namespace reasoning_core
