// Qwen3's mixtures have the dense models' attention, and softmax routing with no shared expert.
#include <algorithm>

#include "model/expert_config.h"
#include "model/family.h"
#include "model/llama_config.h"

namespace reasoning_core::families::qwen3_moe {
namespace {

void add_experts(const Fields& config, ModelSpec& spec) {
  const bool normalise = config.flag("norm_topk_prob").value_or(false);
  const ExpertsSpec experts{
      .routing = read_expert_counts(config, "num_experts",
                                    {.experts = 128, .chosen = 8, .normalise = normalise}),
      .size = config.integer("moe_intermediate_size", 1, kMaxWidth).value_or(768)};
  const int step = config.integer("decoder_sparse_step", 1, kMaxWidth).value_or(1);
  std::vector<int> dense;
  for (const Json& layer : config.array("mlp_only_layers"))
    dense.push_back(config.as_integer(layer, "mlp_only_layers", 0, kMaxWidth));
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    if ((layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0)
      spec.layers[layer].feed_forward = experts;
  }
}

ModelSpec read_spec(const Fields& config) {
  const bool attention_bias = config.flag("attention_bias").value_or(false);
  ModelSpec spec = read_llama_like(
      config,
      {.kv_heads = 4, .qkv_bias = attention_bias, .output_bias = attention_bias, .qk_norm = true});
  refuse_optional_window(config, spec, 4096, true);
  add_experts(config, spec);
  return spec;
}

}  // namespace

extern const Family kFamily{
    .model_type = "qwen3_moe", .architecture = "Qwen3MoeForCausalLM", .read_spec = read_spec};

}  // namespace reasoning_core::families::qwen3_moe
