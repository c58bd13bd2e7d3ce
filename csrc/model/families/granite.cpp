// Granite's dense models are Llama with four multipliers.
#include <cmath>

#include "model/family.h"

namespace reasoning_core::families::llama {
extern const Family kFamily;
}  // namespace reasoning_core::families::llama

namespace reasoning_core::families::granite {
namespace {

float multiplier(const Fields& config, const std::string& key) {
  const auto value = static_cast<float>(config.number(key).value_or(1));
  if (!std::isnormal(value) || value < 0) config.reject(key, "above 0", *config.find(key));
  return value;
}

ModelSpec read_spec(const Fields& config) {
  ModelSpec spec = llama::kFamily.read_spec(config);
  spec.embedding_multiplier = multiplier(config, "embedding_multiplier");
  spec.logit_multiplier = 1 / multiplier(config, "logits_scaling");
  for (LayerSpec& layer : spec.layers) {
    layer.residual_multiplier = multiplier(config, "residual_multiplier");
    // Granite's multiplier takes the place of 1 / sqrt(head_dim), which the kernels apply.
    AttentionSpec& attention = *layer.attention();
    attention.query_multiplier = multiplier(config, "attention_multiplier") *
                                 std::sqrt(static_cast<float>(attention.head_dim));
  }
  return spec;
}

}  // namespace

extern const Family kFamily{
    .model_type = "granite", .architecture = "GraniteForCausalLM", .read_spec = read_spec};

}  // namespace reasoning_core::families::granite
