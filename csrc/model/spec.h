// The description of a model that everything outside model/ works from. A family's file builds it
// from config.json, so no other code needs to know which family a model belongs to.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "model/quantisation.h"

namespace reasoning_core {

constexpr int kMaxVocabulary = 1 << 22;
constexpr int kMaxHeadDim = 512;

// Every kind of rotary position embedding comes down to a frequency for each pair of dimensions.
struct Rope {
  // These are in radians for each position. With n frequencies, dimension i of a head pairs with
  // dimension n + i, and the dimensions from 2n on are left as they are.
  std::vector<float> frequencies;
  // This multiplies both the cosine and the sine.
  float magnitude = 1;

  bool operator==(const Rope&) const = default;
};

// Causal grouped-query attention, whose keys and values are kept in the pages.
struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  // If this is set, each head of the queries and of the keys has an RMS norm before RoPE.
  bool qk_norm = false;
  std::optional<Rope> rope{};
  // Scores are multiplied by this, in addition to the usual 1 / sqrt(head_dim).
  float query_multiplier = 1;
  // A query sees this many positions, its own included. No kernel masks a window, so the model's
  // context is never longer than a window is.
  std::optional<int> window{};

  int group_size() const { return heads / kv_heads; }
  int query_size() const { return heads * head_dim; }
  int kv_size() const { return kv_heads * head_dim; }
  bool operator==(const AttentionSpec&) const = default;
};

// A dense SwiGLU feed-forward network, whose inner width is `size`.
struct MlpSpec {
  int size = 0;
  bool bias = false;

  bool operator==(const MlpSpec&) const = default;
};

// A layer may lack its mixer or its feed-forward network.
using Absent = std::monostate;

// A layer has two parts. Each reads the normalised residual stream and adds its output to it. The
// mixer looks at earlier positions, and the feed-forward network works on each position alone.
struct LayerSpec {
  std::variant<Absent, AttentionSpec> mixer;
  std::variant<Absent, MlpSpec> feed_forward;
  // Each part's output is multiplied by this before it is added to the residual stream.
  float residual_multiplier = 1;

  // These return null if the part is of another kind.
  const AttentionSpec* attention() const { return std::get_if<AttentionSpec>(&mixer); }
  AttentionSpec* attention() { return std::get_if<AttentionSpec>(&mixer); }
  const MlpSpec* mlp() const { return std::get_if<MlpSpec>(&feed_forward); }
  MlpSpec* mlp() { return std::get_if<MlpSpec>(&feed_forward); }
  bool operator==(const LayerSpec&) const = default;
};

// The shape of a decoder-only language model.
struct ModelSpec {
  // This is the class's name in transformers, such as "LlamaForCausalLM".
  std::string architecture;
  int vocab_size = 0;
  int hidden_size = 0;
  int context_length = 0;
  // If the engine allows a shorter context than config.json does, this says why.
  std::string context_cut_by;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  float embedding_multiplier = 1;
  float logit_multiplier = 1;
  std::vector<LayerSpec> layers;
  // This is set if the checkpoint was published with quantised weights.
  std::optional<Quantisation> quantisation;

  int layer_count() const { return static_cast<int>(layers.size()); }
  // Shortens the context to `length` if it is longer, and records the reason.
  void cut_context(int length, const std::string& reason);
  // Returns the attention of each layer that has one, in order.
  std::vector<const AttentionSpec*> attentions() const;

  // These two add up the widths of all the layers, which is what one position costs.
  double total_query_size() const;
  double total_kv_size() const;
  // These two count the weights in the layers' matrices, and in the output matrix.
  double layer_weights() const;
  double head_weights() const { return 1.0 * vocab_size * hidden_size; }
};

}  // namespace reasoning_core
