#pragma once

#include "model/json.h"
#include "model/spec.h"

namespace reasoning_core {

// Positions are multiplied as floats, which count exactly up to here.
constexpr int kMaxContext = 1 << 24;

// Sets spec.rope from either spelling of the settings, and lengthens spec.context_length where
// YaRN does. spec.head_dim and spec.context_length must be set.
void read_rope(const Fields& config, double default_theta, ModelSpec& spec);

}  // namespace reasoning_core
