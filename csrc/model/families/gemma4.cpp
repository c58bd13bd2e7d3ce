// The text model of Gemma 4 has windows in five layers of six, wider heads in the others, and norms
// around every part. The mixture has experts beside its MLPs. The small models give each layer an
// embedding of its own, and their last layers reuse the keys and values of earlier ones.
#include <cmath>

#include "model/expert_config.h"
#include "model/family.h"
#include "model/llama_config.h"

namespace reasoning_core::families::gemma4 {
namespace {

constexpr LlamaLike kUsual{.context_length = 131072,
                           .kv_heads = 4,
                           .head_dim = 256,
                           .tied_embeddings = true,
                           .qk_norm = true};

// transformers writes each full layer's head shape under "per_layer_config". The published configs
// have two keys for all those layers.
void read_head_shape(const Fields& config, int layer, bool slides, AttentionSpec& attention) {
  const auto take = [&](const Fields& from, const char* dim_key, const char* heads_key) {
    attention.head_dim = from.integer(dim_key, 2, kMaxHeadDim).value_or(attention.head_dim);
    attention.kv_heads = from.integer(heads_key, 1, attention.heads).value_or(attention.kv_heads);
  };
  const Fields by_layer = config.object("per_layer_config");
  for (const auto& [number, entry] : by_layer.json().items()) {
    if (number.ends_with(concat(layer)) &&
        number.find_first_not_of('0') >= number.size() - concat(layer).size())
      take(by_layer.object(number), "head_dim", "num_key_value_heads");
  }
  if (!slides && !config.has_key("per_layer_config")) {
    attention.head_dim = 512;
    take(config, "global_head_dim", attention.keys_give_values ? "num_global_key_value_heads" : "");
  }
  check_heads(config, attention);
}

Rope read_own_rope(const Fields& config, bool slides, int head_dim, ModelSpec& spec) {
  const Json usual{
      {"sliding_attention", Json::object()},
      {"full_attention",
       {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}, {"rope_theta", 1e6}}}};
  const Fields by_type = config.find("rope_parameters") ? config.object("rope_parameters")
                                                        : Fields(usual, config.source());
  return read_rope(config, by_type.object(slides ? "sliding_attention" : "full_attention"), {},
                   head_dim, spec);
}

AttentionSpec read_own_attention(const Fields& config, int layer, bool slides, ModelSpec& spec) {
  AttentionSpec attention = read_attention(config, kUsual, spec.hidden_size);
  attention.qkv_bias = attention.output_bias = config.flag("attention_bias").value_or(false);
  attention.value_norm = true;
  attention.keys_give_values = !slides && config.flag("attention_k_eq_v").value_or(false);
  read_head_shape(config, layer, slides, attention);
  // The scores are not divided by anything.
  attention.query_multiplier = std::sqrt(static_cast<float>(attention.head_dim));
  attention.rope = read_own_rope(config, slides, attention.head_dim, spec);
  if (slides) attention.window = read_window(config, 512);
  return attention;
}

ExpertsSpec read_experts(const Fields& config, const MlpSpec& mlp) {
  const int experts = required_size(config, "num_experts", kMaxExperts);
  return {.routing = {.experts = experts,
                      .chosen = required_size(config, "top_k_experts", experts),
                      .normalise = true},
          .size = required_size(config, "moe_intermediate_size", kMaxWidth),
          .shared_size = mlp.size,
          .activation = mlp.activation,
          .has_own_norms = true};
}

// Each of the last layers reads the KV of the last layer of its kind before them.
void share_kv(const Fields& config, const std::vector<bool>& slides, ModelSpec& spec) {
  const std::string key = "num_kv_shared_layers";
  const int sharing = config.integer(key, 0, spec.layer_count()).value_or(0);
  const int first = spec.layer_count() - sharing;
  for (int index = first; index < spec.layer_count(); ++index) {
    int source = first - 1;
    while (source >= 0 && slides[source] != slides[index]) --source;
    AttentionSpec& own = *spec.layers[index].attention();
    if (source < 0 || *spec.layers[source].attention() != own)
      config.reject(key, "small enough to leave an earlier layer of each kind", sharing);
    own.kv_source = source;
    if (config.flag("use_double_wide_mlp").value_or(false)) spec.layers[index].mlp()->size *= 2;
  }
}

ModelSpec read_spec(const Fields& config) {
  config.require_if_given("hidden_activation", "gelu_pytorch_tanh");
  config.require_if_given("use_bidirectional_attention", "vision");
  ModelSpec spec = read_without_mixers(config, kUsual);
  spec.embedding_multiplier = std::sqrt(static_cast<float>(spec.hidden_size));
  spec.overflows_float16 = true;
  spec.logit_cap = static_cast<float>(config.number("final_logit_softcapping").value_or(0));
  if (spec.logit_cap < 0) config.reject("final_logit_softcapping", "above 0", spec.logit_cap);
  std::vector<bool> slides = read_layer_types(config, spec, "sliding_attention",
                                              [](int layer) { return (layer + 1) % 6 != 0; });
  // transformers does this too, whatever the config says.
  slides.back() = false;
  const int own_input =
      config.integer("hidden_size_per_layer_input", 0, kMaxWidth / spec.layer_count())
          .value_or(config.has_key("hidden_size_per_layer_input") ? 0 : 256);
  if (own_input > 0) config.require_if_given("vocab_size_per_layer_input", spec.vocab_size);
  for (int index = 0; index < spec.layer_count(); ++index) {
    LayerSpec& layer = spec.layers[index];
    layer.mixer = read_own_attention(config, index, slides[index], spec);
    layer.mlp()->activation = kGelu;
    layer.norms = {.inputs = true, .outputs = true, .scales_stream = true};
    layer.own_input_size = own_input;
  }
  share_kv(config, slides, spec);
  if (!config.flag("enable_moe_block").value_or(false)) return spec;
  for (LayerSpec& layer : spec.layers) layer.feed_forward = read_experts(config, *layer.mlp());
  return spec;
}

}  // namespace

extern const Family kFamily{.model_type = "gemma4_text",
                            .architecture = "Gemma4ForCausalLM",
                            .read_spec = read_spec,
                            .tensors = {.experts = {.router = "router.proj.weight",
                                                    .experts = "experts.",
                                                    .fused_gate_up = "experts.gate_up_proj",
                                                    .fused_down = "experts.down_proj",
                                                    .shared = "mlp."}}};

}  // namespace reasoning_core::families::gemma4
