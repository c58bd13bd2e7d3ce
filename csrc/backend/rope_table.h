#pragma once

#include <algorithm>
#include <vector>

#include "base/numeric.h"
#include "model/spec.h"

namespace reasoning_core {

// The distinct RoPEs of a model, so that a device prepares each once for all the layers that use
// it.
struct RopeTable {
  static constexpr int kNone = -1;

  explicit RopeTable(const ModelSpec& spec) {
    for (const LayerSpec& layer : spec.layers) {
      const AttentionSpec* attention = layer.attention();
      of_layer.push_back(attention && attention->rope ? index_of(*attention->rope) : kNone);
    }
  }

  std::vector<Rope> distinct;
  // This has each layer's index in `distinct`, or kNone.
  std::vector<int> of_layer;

 private:
  int index_of(const Rope& rope) {
    const auto index = static_cast<int>(std::ranges::find(distinct, rope) - distinct.begin());
    if (index == count_of(distinct)) distinct.push_back(rope);
    return index;
  }
};

}  // namespace reasoning_core
