// A model's tensors, found and checked but not yet read. Backends read them into their own layouts.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "model/spec.h"
#include "model/tensor.h"

namespace reasoning_core {

struct Linear {
  Tensor weight;                 // [outputs, inputs]
  std::optional<Tensor> bias{};  // [outputs]
  // This is false for a matrix whose inputs differ in size by orders of magnitude.
  bool may_quantise = true;
};

struct AttentionWeights {
  Linear query, key, value, output;
  std::optional<Tensor> query_norm{}, key_norm{};  // [head_dim]
};

struct MlpWeights {
  Linear gate, up, down;
};

// The parts are of the kinds that the layer's LayerSpec names. An absent part has no norm either.
struct LayerWeights {
  Tensor mixer_norm, feed_forward_norm;  // [hidden_size]
  std::variant<Absent, AttentionWeights> mixer;
  std::variant<Absent, MlpWeights> feed_forward;
};

// What an EAGLE-3 head has beyond a model of one layer. Its residual stream starts from a hidden
// state, and its attention reads both that state and the token's embedding.
struct EagleWeights {
  Linear fuse;  // [hidden_size, the target's features]
  Tensor hidden_norm;
  // These have the columns for the hidden state. The layer has those for the embedding.
  Linear query, key, value;
  bool norm_before_residual = false;
};

// Every tensor that a TensorLoader has handed out, in the order in which it did so.
struct TensorInventory {
  std::vector<Tensor> matrices;
  std::vector<Tensor> vectors;
};

struct Weights {
  Linear embedding;  // [vocab_size, hidden_size]
  std::vector<LayerWeights> layers;
  Tensor final_norm;
  // This is unset if the embedding serves as the output matrix.
  std::optional<Linear> head;
  // This is set if the weights are those of an EAGLE-3 head.
  std::optional<EagleWeights> eagle;
  TensorInventory inventory;
};

// What a matrix does in its model. An embedding that is also the output matrix is kHead.
enum class MatrixRole {
  kEmbedding,
  kHead,
  kQuery,
  kKey,
  kValue,
  kOutput,
  kGate,
  kUp,
  kDown,
  kOther
};

struct ModelMatrix {
  const Linear* linear;
  MatrixRole role;
  // This is 0 for a matrix outside the layers.
  int layer;
};

// Lists every matrix that a backend loads.
std::vector<ModelMatrix> list_matrices(const Weights& weights);

// Families take their tensors from a loader, and never from the checkpoint itself. The loader keeps
// the inventory that the fingerprint goes by, so that it cannot miss a tensor.
class TensorLoader {
 public:
  TensorLoader(const TensorSource& source, TensorInventory& inventory)
      : source_(&source), inventory_(&inventory) {}

  Tensor vector(const std::string& name, int size);
  Tensor matrix(const std::string& name, int rows, int columns);
  // Returns the tensor `name`.weight and, if asked, `name`.bias.
  Linear linear(const std::string& name, int outputs, int inputs, bool has_bias = false);

 private:
  const TensorSource* source_;
  TensorInventory* inventory_;
};

}  // namespace reasoning_core
