// GLM-4.5 to 4.7 have DeepSeek's experts and MTP head, and ordinary attention with RoPE on half of
// each head.
#include "model/expert_config.h"
#include "model/family.h"
#include "model/llama_config.h"

namespace reasoning_core::families::glm4_moe {
namespace {

ModelSpec read_spec(const Fields& config) {
  ModelSpec spec =
      read_llama_like(config, {.context_length = 131072,
                               .kv_heads = 8,
                               .norm_epsilon = 1e-5,
                               .rope = {.may_be_partial = true, .rotated_share = 0.5},
                               .qkv_bias = config.flag("attention_bias").value_or(false),
                               .qk_norm = config.flag("use_qk_norm").value_or(false)});
  const ExpertsSpec experts =
      read_deepseek_experts(config, {.routing = {.experts = 128, .chosen = 8}, .size = 1408});
  place_experts(config, experts, 1, spec);
  read_mtp_layer(config, experts, spec);
  return spec;
}

}  // namespace

extern const Family kFamily{
    .model_type = "glm4_moe", .architecture = "Glm4MoeForCausalLM", .read_spec = read_spec};

}  // namespace reasoning_core::families::glm4_moe
