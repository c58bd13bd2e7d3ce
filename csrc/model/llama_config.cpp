#include "model/llama_config.h"

#include <algorithm>

namespace reasoning_core {
namespace {

int required_size(const Fields& config, const std::string& key, int most) {
  return config.required(config.integer(key, 1, most), key);
}

void require_silu(const Fields& config) {
  const std::string activation = config.text("hidden_act").value_or("silu");
  if (activation == "silu" || activation == "swish") return;
  fail(ErrorCode::kModel, config.source(), ": the activation \"", activation,
       "\" is not supported, only silu");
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
  if (heads % kv_heads != 0) {
    fail(ErrorCode::kModel, config.source(), ": num_attention_heads (", heads,
         ") must be a multiple of num_key_value_heads (", kv_heads, ")");
  }
  if (head_dim < 2 || head_dim > kMaxHeadDim || head_dim % 2 != 0)
    config.reject("head_dim", concat("even and at most ", kMaxHeadDim), head_dim);
  return {.heads = heads,
          .kv_heads = kv_heads,
          .head_dim = head_dim,
          .qkv_bias = family.qkv_bias,
          .output_bias = family.output_bias,
          .qk_norm = family.qk_norm,
          .window = family.window};
}

bool uses_optional_window(const Fields& config) {
  return config.flag("use_sliding_window").value_or(false);
}

}  // namespace

ModelSpec read_without_mixers(const Fields& config, const LlamaLike& family) {
  require_silu(config);
  ModelSpec spec;
  spec.vocab_size = required_size(config, "vocab_size", kMaxVocabulary);
  spec.hidden_size = required_size(config, "hidden_size", kMaxWidth);
  const MlpSpec mlp{.size = required_size(config, "intermediate_size", kMaxWidth),
                    .bias = family.mlp_bias};
  const int layers = required_size(config, "num_hidden_layers", kMaxLayersOrHeads);
  spec.norm_epsilon =
      static_cast<float>(config.number("rms_norm_eps").value_or(family.norm_epsilon));
  if (spec.norm_epsilon < 0) config.reject("rms_norm_eps", "at least 0", spec.norm_epsilon);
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

void refuse_optional_window(const Fields& config, const ModelSpec& spec,
                            std::optional<int> default_window, bool some_layer_slides) {
  if (!uses_optional_window(config)) return;
  if (const Json& types = config.array("layer_types"); !types.empty()) {
    some_layer_slides = std::ranges::any_of(types, [](const Json& type) {
      return !type.is_string() || type.get_ref<const std::string&>() != "full_attention";
    });
  }
  if (!some_layer_slides) return;
  const int window = read_window(config, default_window).value_or(spec.context_length);
  if (window >= spec.context_length) return;
  fail(ErrorCode::kModel, config.source(), ": sliding-window attention is not supported ",
       "(use_sliding_window is true, with a sliding_window of ", window, ")");
}

void refuse_qwen_window(const Fields& config, const ModelSpec& spec) {
  if (!uses_optional_window(config)) return;
  const int first_sliding = config.integer("max_window_layers", 0, kMaxWidth).value_or(28);
  refuse_optional_window(config, spec, 4096, first_sliding < spec.layer_count());
}

}  // namespace reasoning_core
