// Finds tensors under the names that Llama introduced and most other families have kept.
//
// The fingerprint goes through the tensors in the order in which these functions ask for them. So
// changing that order would make users' disk caches and remote pages miss.
#pragma once

#include <string>

#include "model/expert_tensors.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

// `prefix` is that of the layer's tensors, such as "model.layers.0.".
AttentionWeights find_llama_attention(TensorLoader& loader, const std::string& prefix,
                                      const AttentionSpec& spec, int hidden_size);
// This is for attention whose queries, keys and values are projected from `inputs` values.
AttentionWeights find_attention_over(int inputs, TensorLoader& loader, const std::string& prefix,
                                     const AttentionSpec& spec, int hidden_size);
MlpWeights find_llama_mlp(TensorLoader& loader, const std::string& prefix, const MlpSpec& spec,
                          int hidden_size);

// A family's names for the tensors of its MTP head. All of them follow `prefix`. If that is null,
// the head is stored as one more layer of the model.
struct MtpNames {
  const char* prefix = nullptr;
  const char* layer = "";
  const char* projection = "eh_proj.weight";
  const char* embedding_norm = "enorm.weight";
  const char* hidden_norm = "hnorm.weight";
  const char* final_norm = "shared_head.norm.weight";
};

// How a family finds each kind of part of a layer. It replaces those that it stores differently.
struct LayerTensors {
  decltype(&find_llama_attention) attention = find_llama_attention;
  decltype(&find_llama_mlp) mlp = find_llama_mlp;
  decltype(&reasoning_core::find_experts) find_experts = reasoning_core::find_experts;
  ExpertNames experts{};
  // The weights of the norms are stored less this, except within a recurrent layer.
  float norm_offset = 0;
  MtpNames mtp{};
};

LayerWeights find_layer(TensorLoader& loader, const std::string& prefix, const LayerSpec& spec,
                        int hidden_size, const LayerTensors& tensors);
Weights find_llama_like_weights(const ModelSpec& spec, const TensorSource& source,
                                const LayerTensors& tensors);

}  // namespace reasoning_core
