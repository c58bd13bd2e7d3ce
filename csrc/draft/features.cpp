#include "draft/features.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core::draft {

FeatureStore::FeatureStore(std::vector<int> layers, int hidden_size, int positions)
    : layers_(std::move(layers)),
      width_(count_of(layers_) * hidden_size),
      values_(sizeof(float) * width_ * positions),
      keys_(positions) {}

void FeatureStore::add_taps(Step& step) const {
  for (int row = 0; row < count_of(step.rows); ++row) {
    for (const int layer : layers_) step.taps.push_back({row, layer});
  }
}

void FeatureStore::store(std::uint64_t path_hash, const StepResult& result, int row) {
  const auto oldest = places_.find(keys_[next_]);
  if (oldest != places_.end() && oldest->second == next_) places_.erase(oldest);
  keys_[next_] = path_hash;
  places_[path_hash] = next_;
  float* out = values_.data<float>() + std::ptrdiff_t{next_} * width_;
  for (const auto& tap : std::span(result.taps).subspan(row * layers_.size(), layers_.size())) {
    out = std::ranges::copy(tap, out).out;
  }
  next_ = (next_ + 1) % capacity();
}

std::span<const float> FeatureStore::find(std::uint64_t path_hash) const {
  const auto found = places_.find(path_hash);
  if (found == places_.end()) return {};
  return {values_.data<float>() + std::ptrdiff_t{found->second} * width_,
          static_cast<std::size_t>(width_)};
}

}  // namespace reasoning_core::draft
