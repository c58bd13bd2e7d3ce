// MiniMax-M2 has sigmoid routing with a selection bias in every layer, partial RoPE, and one norm
// over all the heads of the queries and of the keys.
#include "model/expert_config.h"
#include "model/family.h"
#include "model/llama_config.h"

namespace reasoning_core::families::minimax_m2 {
namespace {

constexpr int kUsualHeadDim = 128;

// transformers ignores these keys, and would run a model that has other values wrongly.
void require_published_settings(const Fields& config) {
  config.require_if_given("scoring_func", "sigmoid");
  config.require_if_given("use_routing_bias", true);
  config.require_if_given("shared_intermediate_size", 0);
  config.require_if_given("use_qk_norm", true);
  config.require_if_given("qk_norm_type", "per_layer");
  for (const Json& type : config.array("attn_type_list")) {
    if (type != 1)
      config.reject("attn_type_list", "all 1, since linear attention is not supported", type);
  }
}

ModelSpec read_spec(const Fields& config) {
  require_published_settings(config);
  const int head_dim = config.integer("head_dim", 2, kMaxHeadDim).value_or(kUsualHeadDim);
  const double share =
      1.0 * config.integer("rotary_dim", 2, head_dim).value_or(head_dim) / head_dim;
  ModelSpec spec = read_llama_like(
      config, {.context_length = 196608,
               .kv_heads = 8,
               .head_dim = kUsualHeadDim,
               .rope = {.theta = 5'000'000, .may_be_partial = true, .rotated_share = share},
               .qk_norm = true});
  const RoutingSpec routing = read_expert_counts(config, "num_experts",
                                                 {.experts = 256,
                                                  .chosen = 8,
                                                  .scoring = RoutingSpec::Scoring::kSigmoid,
                                                  .selection_bias = true,
                                                  .normalise = true});
  for (LayerSpec& layer : spec.layers) {
    layer.attention()->qk_norm_spans_heads = true;
    layer.feed_forward = ExpertsSpec{.routing = routing, .size = layer.mlp()->size};
  }
  return spec;
}

}  // namespace

extern const Family kFamily{
    .model_type = "minimax_m2",
    .architecture = "MiniMaxM2ForCausalLM",
    .read_spec = read_spec,
    .tensors = {.experts = {.router = "block_sparse_moe.gate.weight",
                            .selection_bias = "block_sparse_moe.e_score_correction_bias",
                            .experts = "block_sparse_moe.experts.",
                            .gate = "w1",
                            .up = "w3",
                            .down = "w2"}}};

}  // namespace reasoning_core::families::minimax_m2
