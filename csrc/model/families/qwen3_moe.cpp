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
  place_qwen_experts(config, experts, spec);
}

ModelSpec read_spec(const Fields& config) {
  const bool attention_bias = config.flag("attention_bias").value_or(false);
  ModelSpec spec = read_llama_like(
      config,
      {.kv_heads = 4, .qkv_bias = attention_bias, .output_bias = attention_bias, .qk_norm = true});
  add_optional_windows(config, 4096, [](int /*layer*/) { return true; }, spec);
  add_experts(config, spec);
  return spec;
}

}  // namespace

extern const Family kFamily{
    .model_type = "qwen3_moe", .architecture = "Qwen3MoeForCausalLM", .read_spec = read_spec};

}  // namespace reasoning_core::families::qwen3_moe
