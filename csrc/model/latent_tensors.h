// Finds the tensors of latent attention, under DeepSeek's names, and brings them into the absorbed
// form that LatentAttentionSpec describes.
#pragma once

#include <string>

#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

// `prefix` is that of the layer's tensors, such as "model.layers.0.".
LatentAttentionWeights find_latent_attention(TensorLoader& loader, const std::string& prefix,
                                             const LatentAttentionSpec& spec, int hidden_size);

}  // namespace reasoning_core
