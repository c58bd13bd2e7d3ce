// How a model is split across GPUs. Each GPU's part of it is a "shard".
//
// Only outputs, heads and experts are split, never a sum. So each number is computed on one GPU, in
// the way that a single GPU would compute it, and the results have the same bits at any count.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/recurrent_vectors.h"
#include "model/spec.h"

namespace reasoning_core::cuda {

// A Share is one of `count` consecutive stretches, as equal as can be, of some outputs or heads.
struct Share {
  int index = 0;
  int count = 1;

  constexpr int first_of(int size) const {
    return static_cast<int>(std::int64_t{size} * index / count);
  }
  constexpr int end_of(int size) const { return Share{index + 1, count}.first_of(size); }
  constexpr int size_of(int size) const { return end_of(size) - first_of(size); }
  template <class Item>
  std::span<Item> of(std::span<Item> items) const {
    return items.subspan(first_of(count_of(items)), size_of(count_of(items)));
  }
};

// A slot of the pool is cut into lanes, each with an equal share of every layer's heads. A shard
// has some consecutive lanes. The number depends only on the model, so a whole page does too.
int lanes_of(const ModelSpec& spec);

bool splits_heads(const ModelSpec& spec, int layer);

// Returns the model with one of `count` shares of the heads in each layer that splits them.
ModelSpec with_share_of_heads(ModelSpec spec, int count);
RecurrentVectors share_of(const RecurrentVectors& vectors, const RecurrentSpec& spec, Share share);

// Returns what `count` does not divide, such as "its 8 KV heads", if there is any such thing.
std::optional<std::string> find_undivided(const ModelSpec& spec, int count);

}  // namespace reasoning_core::cuda
