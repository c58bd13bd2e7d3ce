// Reads the keys of config.json that describe a mixture of experts.
#pragma once

#include <string>

#include "model/json.h"
#include "model/spec.h"

namespace reasoning_core {

// Returns `usual` with the numbers of experts and of chosen ones that the config gives. The family
// calls the first of them `key`, and transformers may have written "num_local_experts" instead.
RoutingSpec read_expert_counts(const Fields& config, const std::string& key, RoutingSpec usual);

// Reads the experts that DeepSeek-V3 introduced, which have sigmoid scores, a selection bias,
// groups, and shared experts beside them. The numbers in `usual` apply where the config is silent.
ExpertsSpec read_deepseek_experts(const Fields& config, const ExpertsSpec& usual);

// Gives the experts to every layer after the dense ones that "first_k_dense_replace" counts.
void place_experts(const Fields& config, const ExpertsSpec& experts, int usual_dense_layers,
                   ModelSpec& spec);

// Gives the experts to the layers that "mlp_layer_types" calls sparse. Returns false if the config
// has no such list.
bool place_listed_experts(const Fields& config, const ExpertsSpec& experts, ModelSpec& spec);

// This goes by Qwen's "decoder_sparse_step" and "mlp_only_layers" instead.
void place_qwen_experts(const Fields& config, const ExpertsSpec& experts, ModelSpec& spec);

// Sets ModelSpec::mtp_layer, unless the config says that there is none.
void read_mtp_layer(const Fields& config, const ExpertsSpec& experts, ModelSpec& spec);

}  // namespace reasoning_core
