#pragma once

#include <optional>
#include <vector>

#include "model/spec.h"
#include "model/tensor.h"

namespace reasoning_core {

struct Linear {
  Tensor weight;               // [outputs, inputs]
  std::optional<Tensor> bias;  // [outputs]
};

struct LayerWeights {
  Tensor attention_norm;
  Linear query, key, value, output;
  std::optional<Tensor> query_norm, key_norm;  // [head_dim]
  Tensor mlp_norm;
  Linear gate, up, down;
};

// Every tensor that the model needs, found and checked but not yet read.
struct Weights {
  Linear embedding;  // [vocab_size, hidden_size]
  std::vector<LayerWeights> layers;
  Tensor final_norm;
  std::optional<Linear> head;  // Unset if it is the embedding.

  std::vector<const Tensor*> matrices() const;
};

Weights find_weights(const ModelSpec& spec, const TensorSource& source);

}  // namespace reasoning_core
