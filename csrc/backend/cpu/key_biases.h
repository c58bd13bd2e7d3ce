// The biases that int8 keys are stored without, and the tables that rotate them to a position.
// backend/key_smoothing.h says why.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/key_smoothing.h"
#include "backend/rope_table.h"

namespace reasoning_core::cpu {

class KeyBiases {
 public:
  explicit KeyBiases(const RopeTable& ropes)
      : ropes_(&ropes), biases_(ropes.of_layer.size()), tables_(ropes.distinct.size()) {}

  void set(int layer, const std::vector<float>& bias) {
    biases_[layer] = bias;
    in_use_ = true;
  }

  // The tables grow with the longest path, since few runs fill a model's context.
  void cover(int position) {
    for (; in_use_ && pages_ <= position / kPageTokens; ++pages_) {
      for (std::size_t i = 0; i < tables_.size(); ++i) add_page(ropes_->distinct[i], tables_[i]);
    }
  }

  // The result is valid until the next call of cover().
  KeyBias of_layer(int layer) const {
    if (biases_[layer].empty()) return {};
    const int rope = ropes_->of_layer[layer];
    if (rope == RopeTable::kNone) return {.values = biases_[layer].data()};
    return {biases_[layer].data(), tables_[rope].data(),
            count_of(ropes_->distinct[rope].frequencies)};
  }

 private:
  void add_page(const Rope& rope, std::vector<std::uint16_t>& table) const {
    for (int pair = 0; pair < count_of(rope.frequencies); ++pair) {
      table.resize(table.size() + 2 * kPageTokens);
      std::uint16_t* cosines = &table[table.size() - 2 * kPageTokens];
      for (int i = 0; i < kPageTokens; ++i)
        std::tie(cosines[i], cosines[kPageTokens + i]) =
            rotation_at(rope, pages_ * kPageTokens + i, pair);
    }
  }

  const RopeTable* ropes_;
  std::vector<std::vector<float>> biases_;          // [layer]
  std::vector<std::vector<std::uint16_t>> tables_;  // [distinct RoPE]
  bool in_use_ = false;
  int pages_ = 0;
};

// Subtracts one KV head's bias from its key at `position`.
inline void subtract_key_bias(const KeyBias& bias, int kv_head, int head_dim, int position,
                              float* key) {
  const float* values = bias.values + kv_head * head_dim;
  for (int i = 0; i < bias.pairs; ++i) {
    const std::uint16_t* entry =
        bias.rotations +
        (std::ptrdiff_t{position} / kPageTokens * bias.pairs + i) * 2 * kPageTokens +
        position % kPageTokens;
    const float cosine = f16_to_float(entry[0]);
    const float sine = f16_to_float(entry[kPageTokens]);
    key[i] -= values[i] * cosine - values[bias.pairs + i] * sine;
    key[bias.pairs + i] -= values[bias.pairs + i] * cosine + values[i] * sine;
  }
  for (int i = 2 * bias.pairs; i < head_dim; ++i) key[i] -= values[i];
}

}  // namespace reasoning_core::cpu
