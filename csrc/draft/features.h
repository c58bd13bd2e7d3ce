#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "backend/step.h"
#include "base/memory.h"

namespace reasoning_core::draft {

// The target's hidden states at the positions that it computed last, for an EAGLE head. They are
// found by RadixTree::path_hash, so it does not matter which run computed them.
class FeatureStore {
 public:
  FeatureStore(std::vector<int> layers, int hidden_size, int positions);

  int width() const { return width_; }
  int capacity() const { return static_cast<int>(keys_.size()); }
  // Asks for every row's features. They must be the step's first taps.
  void add_taps(Step& step) const;
  void store(std::uint64_t path_hash, const StepResult& result, int row);
  // Empty if they are missing.
  std::span<const float> find(std::uint64_t path_hash) const;

 private:
  std::vector<int> layers_;
  int width_;
  Mapping values_;                   // [place][width_], as a ring.
  std::vector<std::uint64_t> keys_;  // [place]
  std::unordered_map<std::uint64_t, int> places_;
  int next_ = 0;
};

}  // namespace reasoning_core::draft
