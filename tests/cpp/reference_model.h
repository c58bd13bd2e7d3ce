#pragma once

#include <vector>

#include "model/spec.h"
#include "model/weights.h"
#include "reasoning_core/options.h"

namespace reasoning_core::test {

using Doubles = std::vector<double>;

struct ReferenceOutput {
  std::vector<Doubles> logprobs;  // [position][token]
  std::vector<Doubles> residual;  // [position][hidden_size], after the last layer.
};

// The plainest forward pass, in float64.
ReferenceOutput run_reference(const ModelSpec& spec, const Weights& weights,
                              const std::vector<Token>& tokens);

}  // namespace reasoning_core::test
