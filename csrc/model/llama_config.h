// Reads the keys of config.json that Llama introduced and most other families have kept.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/json.h"
#include "model/rope.h"
#include "model/spec.h"

namespace reasoning_core {

constexpr int kMaxLayersOrHeads = 1024;

// What a family decides for itself. The sizes apply only where config.json is silent.
struct LlamaLike {
  int context_length = 32768;
  // If these two are unset, the config must give them. The number of layers overrides the config's.
  std::optional<int> layers{};
  std::optional<int> mlp_size{};
  // If this is unset, there are as many KV heads as heads.
  std::optional<int> kv_heads{};
  // If this is unset, a head has hidden_size / heads dimensions.
  std::optional<int> head_dim{};
  const char* norm_epsilon_key = "rms_norm_eps";
  double norm_epsilon = 1e-6;
  bool tied_embeddings = false;
  RopeRules rope{};
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  std::optional<int> window{};
};

// Returns a size from 1 to `most`, which the config must give.
int required_size(const Fields& config, const std::string& key, int most);

// Returns a model whose layers each have a dense MLP, and as yet no mixer.
ModelSpec read_without_mixers(const Fields& config, const LlamaLike& family);
// Returns attention that has no RoPE yet.
AttentionSpec read_attention(const Fields& config, const LlamaLike& family, int hidden_size);
// Throws unless the numbers of heads and their size fit together.
void check_heads(const Fields& config, const AttentionSpec& attention);
// Returns a model whose layers are all alike: attention with RoPE, and then a dense MLP.
ModelSpec read_llama_like(const Fields& config, const LlamaLike& family);

// Returns "sliding_window". The default applies if the key is missing, but not if it is null.
std::optional<int> read_window(const Fields& config, std::optional<int> by_default = {});

using LayerRule = std::function<bool(int layer)>;

// Returns for each layer whether "layer_types" gives it the type `other` in place of
// "full_attention". If the config has no such list, the rule decides.
std::vector<bool> read_layer_types(const Fields& config, const ModelSpec& spec,
                                   const std::string& other, const LayerRule& rule);
// Gives the window to the layers of the type "sliding_attention".
void add_windows(const Fields& config, std::optional<int> default_window, const LayerRule& rule,
                 ModelSpec& spec);
// These two do the same only if "use_sliding_window" is set. The second has Qwen's rule.
void add_optional_windows(const Fields& config, std::optional<int> default_window,
                          const LayerRule& rule, ModelSpec& spec);
void add_qwen_windows(const Fields& config, ModelSpec& spec);

}  // namespace reasoning_core
