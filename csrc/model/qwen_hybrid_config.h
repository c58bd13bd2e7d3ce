// Reads the config.json of Qwen3-Next and of the Qwen3.5 models that followed it. Most of their
// layers are Gated DeltaNet, and the others have gated attention.
#pragma once

#include <optional>

#include "model/json.h"
#include "model/llama_tensors.h"
#include "model/spec.h"

namespace reasoning_core {

// If the family has experts, the numbers in `usual_experts` apply where the config is silent.
ModelSpec read_qwen_hybrid(const Fields& config, int usual_kv_heads,
                           const std::optional<RoutingSpec>& usual_experts);

constexpr LayerTensors kQwenHybridTensors{.experts = {.shared = "mlp.shared_expert."},
                                          .norm_offset = 1,
                                          .mtp = {.prefix = "mtp.",
                                                  .layer = "layers.0.",
                                                  .projection = "fc.weight",
                                                  .embedding_norm = "pre_fc_norm_embedding.weight",
                                                  .hidden_norm = "pre_fc_norm_hidden.weight",
                                                  .final_norm = "norm.weight"}};

}  // namespace reasoning_core
