// A model's tensors, found and checked but not yet read. Backends read them into their own layouts.
#pragma once

#include <array>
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

  // These are Tensor::some_rows() and Tensor::periodic_rows(), for the bias too.
  Linear some_outputs(int first, int count) const {
    return periodic_outputs(weight.rows, first, count);
  }
  Linear periodic_outputs(int period, int first, int count) const;
};

struct AttentionWeights {
  // A layer that reads another's KV has empty matrices for its keys and values.
  Linear query, key, value, output;
  // These have the size of one head, or of all the heads if the norm spans them.
  std::optional<Tensor> query_norm{}, key_norm{};
  std::optional<Linear> gate{};
  std::optional<Tensor> sinks{};  // [heads]
};

struct LatentAttentionWeights {
  // These two exist only if the queries have a bottleneck.
  std::optional<Linear> query_down{};
  std::optional<Tensor> query_norm{};
  Linear query{};
  // Its outputs are the latent and then the rotary key.
  Linear latent{};
  Tensor latent_norm{};
  // The first takes each head's query into the latent's space, and the second takes the head's
  // result out of it.
  std::vector<Linear> keys{};    // [head][latent_dim, plain_dim]
  std::vector<Linear> values{};  // [head][value_dim, latent_dim]
  Linear output{};
};

struct RecurrentWeights {
  Linear query, key, value;
  // This gives each value head's strength before the sigmoid. Mamba2 has none.
  std::optional<Linear> strength;
  // The decays' and the gates' projections may each have a bottleneck before them.
  std::optional<Linear> decay_down, gate_down;
  Linear decay, gate;
  // These are the convolutions of the queries, the keys and the values, with the oldest tap first.
  std::array<Tensor, 3> taps;                       // [channel][tap]
  std::optional<std::array<Tensor, 3>> tap_biases;  // [channel][1]
  Tensor log_rates;                                 // [value_heads]
  Tensor decay_bias;                                // [value_heads][decays_in_head]
  // Mamba2 adds each head's value to its output, times this.
  std::optional<Tensor> skip;
  // This has a weight for each output, or for each of one head's.
  Tensor norm;
  Linear output;
};

struct MlpWeights {
  // The gate is empty if the activation has none.
  Linear gate, up, down;
};

// These are for ExpertsSpec::has_own_norms.
struct ExpertNorms {
  Tensor router_input, routed_input, routed_output, shared_output;  // [hidden_size]
  Tensor expert_scales;                                             // [experts]
};

// This is the part of a layer that LayerSpec::own_input_size describes. Its input is the sum of a
// row of `embedding` and a normalised projection of the model's own embedding.
struct OwnInputWeights {
  Linear embedding, projection;
  Tensor projection_norm;
  Linear gate, output;
  Tensor output_norm;
};

struct ExpertsWeights {
  Linear router;                           // [experts, hidden_size]
  std::optional<Tensor> selection_bias{};  // [experts]
  std::vector<MlpWeights> routed{};
  std::optional<MlpWeights> shared{};
  std::optional<Linear> shared_gate{};  // [1, hidden_size]
  std::optional<ExpertNorms> norms{};
};

// The parts are of the kinds that the layer's LayerSpec names. An absent part has no norm either.
struct LayerWeights {
  std::optional<Tensor> mixer_norm, feed_forward_norm;  // [hidden_size]
  std::variant<Absent, AttentionWeights, LatentAttentionWeights, RecurrentWeights> mixer;
  std::variant<Absent, MlpWeights, ExpertsWeights> feed_forward;
  std::optional<Tensor> mixer_output_norm, feed_forward_output_norm;  // [hidden_size]
  std::optional<OwnInputWeights> own_input;
  std::optional<Tensor> stream_scale;  // [1]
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

// What a head for multi-token prediction has beyond a model of one layer. Its residual stream
// starts from the sum of two products: one with the token's embedding, and one with a hidden state.
struct MtpWeights {
  Tensor target_final_norm, embedding_norm, hidden_norm;
  Linear from_embedding, from_hidden;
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
  // One of these is set if the weights are those of a head that drafts for another model.
  std::optional<EagleWeights> eagle;
  std::optional<MtpWeights> mtp;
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
  int layer = 0;
  // This is true for a matrix of an expert that only some tokens choose.
  bool routed = false;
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
  // Returns a tensor of any shape that has `count` elements, as a vector.
  Tensor flat(const std::string& name, int count);
  Tensor matrix(const std::string& name, int rows, int columns);
  // Returns one of the `count` matrices that a tensor of three dimensions holds.
  Tensor slice(const std::string& name, int index, int count, int rows, int columns);
  bool contains(const std::string& name) const { return source_->contains(name); }
  // Returns the tensor `name`.weight and, if asked, `name`.bias.
  Linear linear(const std::string& name, int outputs, int inputs, bool has_bias = false);

 private:
  const TensorSource* source_;
  TensorInventory* inventory_;
};

}  // namespace reasoning_core
