#pragma once

namespace reasoning_core {

constexpr int kMaxExperts = 1024;
// This is added to the sum of the chosen scores, which may all be 0, before it divides them.
constexpr float kLeastRoutingTotal = 1e-20F;

// A merit is a biased score, as the choice goes by it. It is always finite, so that a token gets
// distinct experts whatever its logits are. A score that is NaN wins, and so fails the token's run.
constexpr float merit_of(float biased_score) {
  constexpr float kLargest = 1e37F;
  if (biased_score < -kLargest) return -kLargest;
  return biased_score < kLargest ? biased_score : kLargest;
}

// How a token chooses its experts. The router gives each expert a score, the token takes the best,
// and their scores become the weights of their outputs. The lower id wins a tie.
struct RoutingSpec {
  enum class Scoring : int { kSoftmax, kSigmoid };

  int experts = 0;
  int chosen = 0;
  Scoring scoring = Scoring::kSoftmax;
  // The experts form equal groups, and a token chooses within the best `kept_groups` of them. A
  // group is worth the sum of its two best scores.
  int groups = 1;
  int kept_groups = 1;
  // The weights are multiplied by this last.
  float scale = 1;
  // If this is set, a bias is added to each score for the choice, but not for the weight.
  bool selection_bias = false;
  // If this is set, the chosen scores are divided by their sum.
  bool normalise = false;

  bool operator==(const RoutingSpec&) const = default;
};

}  // namespace reasoning_core
