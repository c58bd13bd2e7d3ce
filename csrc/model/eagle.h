// EAGLE-3 heads (arXiv 2503.01840), as SafeAILab/EAGLE and vLLM's speculators store them.
#pragma once

#include <filesystem>
#include <vector>

#include "model/spec.h"
#include "model/weights.h"
#include "reasoning_core/token.h"

namespace reasoning_core {

// A head is a model of one layer that drafts for a larger one, its target. It reads the target's
// features, which are the hidden states that enter three of the target's layers.
struct EagleConfig {
  // The spec's vocab_size is the head's own, which may be smaller than the target's.
  ModelSpec spec;
  int target_vocab_size = 0;
  int target_hidden_size = 0;
  // If this is empty, the head reads the usual layers.
  std::vector<int> feature_layers;
  bool norm_before_residual = false;
};

struct EagleHead {
  ModelSpec spec;
  Weights weights;
  // The features are the hidden states that enter these layers of the target.
  std::vector<int> feature_layers;
  // This has the target's id for each token of the head's vocabulary.
  std::vector<Token> target_ids;
};

// Returns the layers that EAGLE-3 reads by default: an early, a middle and a late one.
std::vector<int> usual_feature_layers(const ModelSpec& target);

bool is_eagle_config(const std::filesystem::path& config_path);
EagleConfig read_eagle_config(const std::filesystem::path& config_path);
// Throws kModel unless the head fits the target.
EagleHead find_eagle_head(const EagleConfig& config, const TensorSource& source,
                          const ModelSpec& target, const Linear& target_embedding);

}  // namespace reasoning_core
