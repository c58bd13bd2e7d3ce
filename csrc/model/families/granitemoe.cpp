// Granite's mixtures are its dense models with experts in every layer.
#include "model/expert_config.h"
#include "model/family.h"

namespace reasoning_core::families::granite {
extern const Family kFamily;
}  // namespace reasoning_core::families::granite

namespace reasoning_core::families::granitemoe {
namespace {

ModelSpec read_spec(const Fields& config) {
  ModelSpec spec = granite::kFamily.read_spec(config);
  // Granite takes a softmax of the chosen logits, which equals a normalised softmax of them all.
  const RoutingSpec routing = read_expert_counts(config, "num_local_experts",
                                                 {.experts = 8, .chosen = 2, .normalise = true});
  for (LayerSpec& layer : spec.layers)
    layer.feed_forward = ExpertsSpec{.routing = routing, .size = layer.mlp()->size};
  return spec;
}

}  // namespace

extern const Family kFamily{
    .model_type = "granitemoe",
    .architecture = "GraniteMoeForCausalLM",
    .read_spec = read_spec,
    .tensors = {.experts = {.router = "block_sparse_moe.router.layer.weight",
                            .experts = nullptr,
                            .fused_gate_up = "block_sparse_moe.input_linear.weight",
                            .fused_down = "block_sparse_moe.output_linear.weight"}}};

}  // namespace reasoning_core::families::granitemoe
