// These are simple, slow implementations of the model and of sampling, against which the tests
// check the backends.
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
  // This is the residual stream after the last layer, as [position][hidden_size].
  std::vector<Doubles> residual;
  // For each position, this is the least lead that a chosen expert or group had over the next.
  Doubles margins;
};

// Runs a straightforward forward pass over `tokens`, in float64. It lacks what only Gemma and Olmo
// have, which the Python tests check against transformers.
ReferenceOutput run_reference(const ModelSpec& spec, const Weights& weights,
                              const std::vector<Token>& tokens);

// Returns the token ids from the likeliest to the least likely. Ties are ordered by id.
std::vector<int> by_rank(std::span<const float> logits);
// Returns each token's probability after the temperature and the filters. It uses the textbook
// method, which sorts the tokens and then cuts the list.
Doubles filtered(std::span<const float> logits, const SamplingOptions& options);

}  // namespace reasoning_core::test
