#pragma once

#include <span>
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

// Tokens from the likeliest down, and equal ones by id.
std::vector<int> by_rank(std::span<const float> logits);
// Each token's chance under the temperature and the filters, the textbook way: sort, then cut.
Doubles filtered(std::span<const float> logits, const SamplingOptions& options);

}  // namespace reasoning_core::test
