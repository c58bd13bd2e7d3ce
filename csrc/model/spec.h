// The description of a model that everything outside model/ works from. A family's file builds it
// from config.json, so no other code needs to know which family a model belongs to.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "model/activation.h"
#include "model/quantisation.h"
#include "model/recurrent_spec.h"
#include "model/routing.h"

namespace reasoning_core {

constexpr int kMaxVocabulary = 1 << 22;
constexpr int kMaxHeadDim = 512;
constexpr int kMaxWidth = 1 << 18;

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
  // If this is set too, there is one norm over all the heads, for the queries and for the keys.
  bool qk_norm_spans_heads = false;
  std::optional<Rope> rope{};
  // Scores are multiplied by this, in addition to the usual 1 / sqrt(head_dim).
  float query_multiplier = 1;
  // A query sees this many positions, its own included.
  std::optional<int> window{};
  // If this is not 0, no values are stored. A key's first so many dimensions serve as its value,
  // and RoPE rotates the others. Only a LatentAttentionSpec has this.
  int latent_dim = 0;
  // If this is set, each result is multiplied by the sigmoid of a gate of its own.
  bool gated = false;
  // If this is set, each head's softmax has one more score, which is learnt and has no value.
  bool sinks = false;
  // If this is set, each head of the values has an RMS norm without weights.
  bool value_norm = false;
  // If this is set, the values come from the keys' projection.
  bool keys_give_values = false;
  // If this is set, the layer has only queries, and reads the KV of that earlier layer.
  std::optional<int> kv_source{};

  int value_dim() const { return latent_dim > 0 ? latent_dim : head_dim; }
  int group_size() const { return heads / kv_heads; }
  int query_size() const { return heads * head_dim; }
  int kv_size() const { return kv_heads * head_dim; }
  bool operator==(const AttentionSpec&) const = default;
};

// Multi-head latent attention (arXiv 2405.04434). A position is cached as one small vector, the
// latent, and one rotary key. Every head's key and value are linear in the latent.
//
// The engine never computes those keys and values. It multiplies each query by its head's key
// matrix, attends over the latents themselves, and applies the value matrix to the result. This
// "absorbed" form serves prefill too, since a second form would give other bits.
struct LatentAttentionSpec {
  // This is what happens over the pages: attention with one KV head, of the latent and rotary key.
  AttentionSpec absorbed;
  // Queries pass through a bottleneck of this width. It is 0 if they have none.
  int query_rank = 0;
  // Each head's query has this many dimensions without RoPE, and then the rotary ones.
  int plain_dim = 0;
  int value_dim = 0;
  // This says whether the projections into the latent and into the bottleneck have biases.
  bool input_bias = false;
  // If this is set, RoPE pairs neighbouring dimensions.
  bool interleaved_rope = false;
  // This is for the norms of the latent and of the bottleneck.
  float norm_epsilon = 0;

  int rotary_dim() const { return absorbed.head_dim - absorbed.latent_dim; }
  int query_size() const { return absorbed.heads * (plain_dim + rotary_dim()); }
  int output_size() const { return absorbed.heads * value_dim; }
  bool operator==(const LatentAttentionSpec&) const = default;
};

// A dense feed-forward network, whose inner width is `size`.
struct MlpSpec {
  int size = 0;
  bool bias = false;
  Activation activation{};

  bool operator==(const MlpSpec&) const = default;
};

// A mixture of experts, each of which is a feed-forward network with the inner width `size`.
struct ExpertsSpec {
  RoutingSpec routing;
  int size = 0;
  // Every token also goes through a shared expert of this width, unless that is 0.
  int shared_size = 0;
  // If this is set, the router and the routed experts have biases.
  bool bias = false;
  Activation activation{};
  // If this is set, the shared expert's output is multiplied by the sigmoid of one number.
  bool gates_shared = false;
  // If this is set, the router and the routed experts each normalise the residual stream for
  // themselves, and the routed and the shared output each have a norm. Each expert has a scale too.
  bool has_own_norms = false;

  MlpSpec shared() const { return {.size = shared_size, .activation = activation}; }
  bool operator==(const ExpertsSpec&) const = default;
};

// A layer may lack its mixer or its feed-forward network.
using Absent = std::monostate;

// Where a layer has RMS norms.
struct LayerNorms {
  // These say whether each part's input has one, and whether its output does.
  bool inputs = true;
  bool outputs = false;
  // If this is set, the layer ends by multiplying the residual stream by a learnt number.
  bool scales_stream = false;

  bool operator==(const LayerNorms&) const = default;
};

// A layer has two parts. Each reads the normalised residual stream and adds its output to it. The
// mixer looks at earlier positions, and the feed-forward network works on each position alone.
struct LayerSpec {
  std::variant<Absent, AttentionSpec, LatentAttentionSpec, RecurrentSpec> mixer;
  std::variant<Absent, MlpSpec, ExpertsSpec> feed_forward;
  // Each part's output is multiplied by this before it is added to the residual stream.
  float residual_multiplier = 1;
  LayerNorms norms{};
  // If this is not 0, the layer has a third part, which reads an embedding of this size that is the
  // layer's own. All of a model's layers agree on it.
  int own_input_size = 0;

  // These two return the attention over the pages, which two kinds of mixer have, or else null.
  const AttentionSpec* attention() const {
    return latent() ? &latent()->absorbed : std::get_if<AttentionSpec>(&mixer);
  }
  AttentionSpec* attention() {
    return latent() ? &latent()->absorbed : std::get_if<AttentionSpec>(&mixer);
  }
  // These return null if the part is of another kind.
  const LatentAttentionSpec* latent() const { return std::get_if<LatentAttentionSpec>(&mixer); }
  LatentAttentionSpec* latent() { return std::get_if<LatentAttentionSpec>(&mixer); }
  const RecurrentSpec* recurrent() const { return std::get_if<RecurrentSpec>(&mixer); }
  RecurrentSpec* recurrent() { return std::get_if<RecurrentSpec>(&mixer); }
  const MlpSpec* mlp() const { return std::get_if<MlpSpec>(&feed_forward); }
  MlpSpec* mlp() { return std::get_if<MlpSpec>(&feed_forward); }
  const ExpertsSpec* experts() const { return std::get_if<ExpertsSpec>(&feed_forward); }
  ExpertsSpec* experts() { return std::get_if<ExpertsSpec>(&feed_forward); }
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
  // If this is not 0, each logit x becomes cap * tanh(x / cap).
  float logit_cap = 0;
  // This is set in a family whose activations are known to leave the range of float16.
  bool overflows_float16 = false;
  std::vector<LayerSpec> layers;
  // This is set if the checkpoint was published with quantised weights.
  std::optional<Quantisation> quantisation;
  // This is set if config.json declares a head for multi-token prediction; see model/mtp.h.
  std::optional<LayerSpec> mtp_layer{};

  int layer_count() const { return static_cast<int>(layers.size()); }
  // Shortens the context to `length` if it is longer, and records the reason.
  void cut_context(int length, const std::string& reason);
  // Returns the layer's window, or 0 if it has none that a path within the context could exceed.
  int sliding_window(int layer) const;
  // Returns the most experts that a token chooses in one layer, which is 0 in a dense model.
  int most_chosen() const;
  // Says whether GPUs that share the model each keep a part of a page. All heads read the same
  // latents, so in a model that has any, each GPU keeps whole pages.
  bool splits_pages() const;
  // Returns the attention of each layer that has one, in order.
  std::vector<const AttentionSpec*> attentions() const;
};

}  // namespace reasoning_core
