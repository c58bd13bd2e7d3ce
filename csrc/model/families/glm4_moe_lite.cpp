// GLM-4.7-Flash is DeepSeek-V3 with other defaults, and may list which of its layers are dense.
#include "model/expert_config.h"
#include "model/family.h"
#include "model/latent_config.h"
#include "model/llama_config.h"

namespace reasoning_core::families::glm4_moe_lite {
namespace {

ModelSpec read_spec(const Fields& config) {
  ModelSpec spec = read_without_mixers(config, {.context_length = 202752, .norm_epsilon = 1e-5});
  add_latent_attention(config, {.query_rank = 768, .plain_dim = 192, .value_dim = 256}, spec);
  const ExpertsSpec experts = read_deepseek_experts(
      config, {.routing = {.experts = 64, .chosen = 4, .scale = 1.8F}, .size = 1536});
  if (!place_listed_experts(config, experts, spec)) {
    // transformers ignores "first_k_dense_replace" here, and makes the first layer alone dense.
    for (int layer = 1; layer < spec.layer_count(); ++layer)
      spec.layers[layer].feed_forward = experts;
  }
  read_mtp_layer(config, experts, spec);
  return spec;
}

}  // namespace

extern const Family kFamily{.model_type = "glm4_moe_lite",
                            .architecture = "Glm4MoeLiteForCausalLM",
                            .read_spec = read_spec};

}  // namespace reasoning_core::families::glm4_moe_lite
