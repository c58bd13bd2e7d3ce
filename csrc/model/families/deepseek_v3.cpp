// DeepSeek-V3 and R1 have latent attention, grouped experts after a few dense layers, and an MTP
// head.
#include "model/expert_config.h"
#include "model/family.h"
#include "model/latent_config.h"
#include "model/llama_config.h"

namespace reasoning_core::families::deepseek_v3 {
namespace {

ModelSpec read_spec(const Fields& config) {
  ModelSpec spec = read_without_mixers(config, {.context_length = 4096});
  add_latent_attention(config, {.query_rank = 1536, .plain_dim = 128, .value_dim = 128}, spec);
  const ExpertsSpec experts = read_deepseek_experts(
      config,
      {.routing = {.experts = 256, .chosen = 8, .groups = 8, .kept_groups = 4, .scale = 2.5F},
       .size = 2048});
  place_experts(config, experts, 3, spec);
  read_mtp_layer(config, experts, spec);
  return spec;
}

}  // namespace

extern const Family kFamily{
    .model_type = "deepseek_v3", .architecture = "DeepseekV3ForCausalLM", .read_spec = read_spec};

}  // namespace reasoning_core::families::deepseek_v3
