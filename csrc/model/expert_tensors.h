// Finds the tensors of a mixture of experts.
#pragma once

#include <string>

#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

// A family's names for these tensors, within a layer. A checkpoint may also have any of them under
// the name that transformers uses in memory, which is how it saves them if it is asked to.
struct ExpertNames {
  const char* router = "mlp.gate.weight";
  const char* selection_bias = "mlp.gate.e_score_correction_bias";
  // An expert's matrices are called by this prefix, its number, and one of the next three names.
  // The prefix is null for a family that publishes only fused tensors.
  const char* experts = "mlp.experts.";
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
  // These hold all the experts: [expert][gate and up outputs][input], and [expert][output][input].
  const char* fused_gate_up = "mlp.experts.gate_up_proj";
  const char* fused_down = "mlp.experts.down_proj";
  const char* shared = "mlp.shared_experts.";
};

// Finds a dense network whose matrices' names start with `stem`.
MlpWeights find_network(TensorLoader& loader, const std::string& stem, const MlpSpec& spec,
                        int hidden_size);

// `prefix` is that of the layer's tensors, such as "model.layers.0.".
ExpertsWeights find_experts(TensorLoader& loader, const std::string& prefix,
                            const ExpertsSpec& spec, int hidden_size, const ExpertNames& names);

}  // namespace reasoning_core
