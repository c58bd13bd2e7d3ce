// Finds the tensors of recurrent layers, under the names of the family that introduced each kind.
#pragma once

#include <string>

#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

// `prefix` is that of the layer's tensors, such as "model.layers.0.".
RecurrentWeights find_recurrent(TensorLoader& loader, const std::string& prefix,
                                const RecurrentSpec& spec, int hidden_size);

}  // namespace reasoning_core
