// Rounds an output's weights to integers, with the scales that leave the least squared error.
#pragma once

#include <span>

#include "backend/quantise.h"

namespace reasoning_core {

// `weights` is [outputs.size()][inputs]. The format is kInt8Format, or has Scales::kPacked.
void round_weights(std::span<const float> weights, int inputs, WeightFormat format,
                   std::span<EncodedOutput> outputs);

}  // namespace reasoning_core
