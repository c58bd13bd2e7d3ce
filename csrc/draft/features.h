#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "backend/step.h"
#include "base/memory.h"

namespace reasoning_core::draft {

// A ring buffer of features, which are the target model's hidden states that a drafting head reads.
// It keeps those of the positions that the target computed most recently. A position is found by
// the RadixTree::path_hash() of the path that ends there, so it does not matter which run computed
// it.
class FeatureStore {
 public:
  // A position's features are its hidden states at each of `layers`, one after another. The store
  // keeps the features of `positions` positions.
  FeatureStore(std::vector<int> layers, int hidden_size, int positions);

  // Returns the number of floats in one position's features.
  int width() const { return width_; }
  int capacity() const { return static_cast<int>(keys_.size()); }
  // Makes the step return the features of all its rows. The step must have no taps yet.
  void add_taps(Step& step) const;
  // Copies one row's features from the result of such a step, over the oldest in the store.
  void store(std::uint64_t path_hash, const StepResult& result, int row);
  void clear() { places_.clear(); }
  // Returns the position's features, or an empty span if they are missing.
  std::span<const float> find(std::uint64_t path_hash) const;

 private:
  std::vector<int> layers_;
  int width_;
  Mapping values_;                   // [place in the ring][width_]
  std::vector<std::uint64_t> keys_;  // [place in the ring]
  // This maps a path's hash to its place in the ring.
  std::unordered_map<std::uint64_t, int> places_;
  int next_ = 0;
};

}  // namespace reasoning_core::draft
