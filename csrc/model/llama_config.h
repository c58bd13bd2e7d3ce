// Reads the keys of config.json that Llama introduced and most other families have kept.
#pragma once

#include <optional>

#include "model/json.h"
#include "model/rope.h"
#include "model/spec.h"

namespace reasoning_core {

constexpr int kMaxLayersOrHeads = 1024;

// What a family decides for itself. The sizes apply only where config.json is silent.
struct LlamaLike {
  int context_length = 32768;
  // If this is unset, there are as many KV heads as heads.
  std::optional<int> kv_heads{};
  // If this is unset, a head has hidden_size / heads dimensions.
  std::optional<int> head_dim{};
  double norm_epsilon = 1e-6;
  bool tied_embeddings = false;
  RopeRules rope{};
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  std::optional<int> window{};
};

// Returns a model whose layers each have a dense MLP, and as yet no mixer.
ModelSpec read_without_mixers(const Fields& config, const LlamaLike& family);
// Returns a model whose layers are all alike: attention with RoPE, and then a dense MLP.
ModelSpec read_llama_like(const Fields& config, const LlamaLike& family);

// Returns "sliding_window". The default applies if the key is missing, but not if it is null.
std::optional<int> read_window(const Fields& config, std::optional<int> by_default = {});

// These two are for families in which "use_sliding_window" gives some layers a window. They refuse
// a model in which such a window is shorter than the context. Unless "layer_types" lists the
// layers, the first takes the caller's word on whether any has a window, and the second uses Qwen's
// rule.
void refuse_optional_window(const Fields& config, const ModelSpec& spec,
                            std::optional<int> default_window, bool some_layer_slides);
void refuse_qwen_window(const Fields& config, const ModelSpec& spec);

}  // namespace reasoning_core
