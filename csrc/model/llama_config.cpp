#include "model/llama_config.h"

#include <algorithm>

namespace reasoning_core {
namespace {

void require_silu(const Fields& config) {
  const std::string activation = config.text("hidden_act").value_or("silu");
  if (activation == "silu" || activation == "swish") return;
  fail(ErrorCode::kModel, config.source(), ": the activation \"", activation,
       "\" is not supported, only silu");
}

}  // namespace

int required_size(const Fields& config, const std::string& key, int most) {
  return config.required(config.integer(key, 1, most), key);
}

void check_heads(const Fields& config, const AttentionSpec& attention) {
  if (attention.heads % attention.kv_heads != 0) {
    fail(ErrorCode::kModel, config.source(), ": num_attention_heads (", attention.heads,
         ") must be a multiple of num_key_value_heads (", attention.kv_heads, ")");
  }
  const int head_dim = attention.head_dim;
  if (head_dim < 2 || head_dim > kMaxHeadDim || head_dim % 2 != 0)
    config.reject("head_dim", concat("even and at most ", kMaxHeadDim), head_dim);
}

AttentionSpec read_attention(const Fields& config, const LlamaLike& family, int hidden_size) {
  const int heads = required_size(config, "num_attention_heads", kMaxLayersOrHeads);
  // A null here means "as many as heads" even where the family's default is another number.
  const int usual_kv_heads =
      config.has_key("num_key_value_heads") ? heads : family.kv_heads.value_or(heads);
  const int kv_heads =
      config.integer("num_key_value_heads", 1, kMaxLayersOrHeads).value_or(usual_kv_heads);
  const int head_dim = config.integer("head_dim", 2, kMaxHeadDim)
                           .value_or(family.head_dim.value_or(hidden_size / heads));
  const AttentionSpec attention{.heads = heads,
                                .kv_heads = kv_heads,
                                .head_dim = head_dim,
                                .qkv_bias = family.qkv_bias,
                                .output_bias = family.output_bias,
                                .qk_norm = family.qk_norm,
                                .window = family.window};
  check_heads(config, attention);
  return attention;
}

ModelSpec read_without_mixers(const Fields& config, const LlamaLike& family) {
  require_silu(config);
  ModelSpec spec;
  spec.vocab_size = required_size(config, "vocab_size", kMaxVocabulary);
  spec.hidden_size = required_size(config, "hidden_size", kMaxWidth);
  const MlpSpec mlp{.size = family.mlp_size && !config.find("intermediate_size")
                                ? *family.mlp_size
                                : required_size(config, "intermediate_size", kMaxWidth),
                    .bias = family.mlp_bias};
  const int layers = family.layers ? *family.layers
                                   : required_size(config, "num_hidden_layers", kMaxLayersOrHeads);
  spec.norm_epsilon =
      static_cast<float>(config.number(family.norm_epsilon_key).value_or(family.norm_epsilon));
  if (spec.norm_epsilon < 0)
    config.reject(family.norm_epsilon_key, "at least 0", spec.norm_epsilon);
  spec.tied_embeddings = config.flag("tie_word_embeddings").value_or(family.tied_embeddings);
  spec.context_length =
      config.integer("max_position_embeddings", 1, kMaxContext).value_or(family.context_length);
  spec.layers.assign(layers, {.mixer = Absent{}, .feed_forward = mlp});
  return spec;
}

ModelSpec read_llama_like(const Fields& config, const LlamaLike& family) {
  ModelSpec spec = read_without_mixers(config, family);
  AttentionSpec attention = read_attention(config, family, spec.hidden_size);
  attention.rope = read_rope(config, family.rope, attention.head_dim, spec);
  for (LayerSpec& layer : spec.layers) layer.mixer = attention;
  return spec;
}

std::optional<int> read_window(const Fields& config, std::optional<int> by_default) {
  return config.has_key("sliding_window") ? config.integer("sliding_window", 1, kMaxContext)
                                          : by_default;
}

std::vector<bool> read_layer_types(const Fields& config, const ModelSpec& spec,
                                   const std::string& other, const LayerRule& rule) {
  const Json& types = config.array("layer_types");
  if (!types.empty() && std::ssize(types) != spec.layer_count())
    config.reject("layer_types", "a list with an entry for each layer", types);
  std::vector<bool> is_other(spec.layers.size());
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    is_other[layer] = types.empty() ? rule(layer) : types[layer] == other;
    if (!types.empty() && !is_other[layer] && types[layer] != "full_attention")
      config.reject("layer_types", "full_attention or " + other, types[layer]);
  }
  return is_other;
}

void add_windows(const Fields& config, std::optional<int> default_window, const LayerRule& rule,
                 ModelSpec& spec) {
  const std::vector<bool> slides = read_layer_types(config, spec, "sliding_attention", rule);
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    if (slides[layer]) spec.layers[layer].attention()->window = read_window(config, default_window);
  }
}

// A window that never slides is left out, since the fingerprints of released models have none.
void add_optional_windows(const Fields& config, std::optional<int> default_window,
                          const LayerRule& rule, ModelSpec& spec) {
  if (!config.flag("use_sliding_window").value_or(false)) return;
  add_windows(config, default_window, rule, spec);
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    if (spec.sliding_window(layer) == 0) spec.layers[layer].attention()->window.reset();
  }
}

void add_qwen_windows(const Fields& config, ModelSpec& spec) {
  const auto slides = [&](int layer) {
    return layer >= config.integer("max_window_layers", 0, kMaxWidth).value_or(28);
  };
  add_optional_windows(config, 4096, slides, spec);
}

}  // namespace reasoning_core
