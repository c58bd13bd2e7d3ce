#include "model/qwen_hybrid_config.h"

#include "model/expert_config.h"
#include "model/llama_config.h"

namespace reasoning_core {
namespace {

RecurrentSpec read_gated_delta(const Fields& config) {
  const RecurrentSpec spec{
      .key_heads = config.integer("linear_num_key_heads", 1, kMaxLayersOrHeads).value_or(16),
      .value_heads = config.integer("linear_num_value_heads", 1, kMaxLayersOrHeads).value_or(32),
      .key_dim = config.integer("linear_key_head_dim", 1, kMaxRecurrentDim).value_or(128),
      .value_dim = config.integer("linear_value_head_dim", 1, kMaxRecurrentDim).value_or(128),
      .taps = config.integer("linear_conv_kernel_dim", 1, kMaxConvolutionTaps).value_or(4)};
  if (spec.value_heads % spec.key_heads != 0)
    config.reject("linear_num_value_heads", "a multiple of linear_num_key_heads", spec.value_heads);
  return spec;
}

ExpertsSpec read_experts(const Fields& config, RoutingSpec usual) {
  usual.normalise = config.flag("norm_topk_prob").value_or(true);
  return {
      .routing = read_expert_counts(config, "num_experts", usual),
      .size = config.integer("moe_intermediate_size", 1, kMaxWidth).value_or(512),
      .shared_size = config.integer("shared_expert_intermediate_size", 1, kMaxWidth).value_or(512),
      .gates_shared = true};
}

}  // namespace

ModelSpec read_qwen_hybrid(const Fields& config, int usual_kv_heads,
                           const std::optional<RoutingSpec>& usual_experts) {
  // transformers ignores these keys, and would run a model that has other values wrongly.
  config.require_if_given("attn_output_gate", true);
  config.require_if_given("mtp_use_dedicated_embeddings", false);
  const bool bias = config.flag("attention_bias").value_or(false);
  ModelSpec spec =
      read_llama_like(config, {.mlp_size = usual_experts ? std::optional(5632) : std::nullopt,
                               .kv_heads = usual_kv_heads,
                               .head_dim = 256,
                               .rope = {.may_be_partial = true, .rotated_share = 0.25},
                               .qkv_bias = bias,
                               .output_bias = bias,
                               .qk_norm = true});
  for (LayerSpec& layer : spec.layers) layer.attention()->gated = true;
  spec.mtp_layer = spec.layers.front();
  if (usual_experts) {
    const ExpertsSpec experts = read_experts(config, *usual_experts);
    place_qwen_experts(config, experts, spec);
    spec.mtp_layer->feed_forward = experts;
  }
  const int interval = config.integer("full_attention_interval", 1, kMaxLayersOrHeads).value_or(4);
  const std::vector<bool> recurrent = read_layer_types(
      config, spec, "linear_attention", [&](int layer) { return (layer + 1) % interval != 0; });
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    if (recurrent[layer]) spec.layers[layer].mixer = read_gated_delta(config);
  }
  return spec;
}

}  // namespace reasoning_core
