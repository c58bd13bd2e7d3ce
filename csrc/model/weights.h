#pragma once

#include <optional>
#include <vector>

#include "model/spec.h"
#include "model/tensor.h"

namespace reasoning_core {

struct Linear {
  Tensor weight;               // [outputs, inputs]
  std::optional<Tensor> bias;  // [outputs]
  bool may_quantise = true;    // Not if its inputs differ in size by orders of magnitude.
};

struct LayerWeights {
  Tensor attention_norm;
  Linear query, key, value, output;
  std::optional<Tensor> query_norm, key_norm;  // [head_dim]
  Tensor mlp_norm;
  Linear gate, up, down;
};

// What an EAGLE-3 head has beyond a model of one layer. Its residual stream starts from a hidden
// state, and its attention reads both that and the token's embedding.
struct EagleWeights {
  Linear fuse;  // [hidden_size, the target's features]
  Tensor hidden_norm;
  Linear query, key, value;  // The columns for the hidden state. The layer has the embedding's.
  bool norm_before_residual = false;
};

// Every tensor that the model needs, found and checked but not yet read.
struct Weights {
  Linear embedding;  // [vocab_size, hidden_size]
  std::vector<LayerWeights> layers;
  Tensor final_norm;
  std::optional<Linear> head;  // Unset if it is the embedding.
  std::optional<EagleWeights> eagle;

  std::vector<const Tensor*> matrices() const;
};

// The tensors whose names start with `prefix`. Attention's projections have `inputs` columns.
LayerWeights find_layer(const ModelSpec& spec, const TensorSource& source,
                        const std::string& prefix, int inputs);
Weights find_weights(const ModelSpec& spec, const TensorSource& source);

}  // namespace reasoning_core
