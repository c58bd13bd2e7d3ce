// EAGLE-3 heads (arXiv 2503.01840), as SafeAILab/EAGLE and vLLM's speculators store them.
#pragma once

#include <filesystem>
#include <vector>

#include "model/spec.h"
#include "model/weights.h"
#include "reasoning_core/options.h"

namespace reasoning_core {

struct EagleConfig {
  ModelSpec spec;  // Its vocab_size is the head's reduced one.
  int target_vocab_size = 0;
  int target_hidden_size = 0;
  std::vector<int> feature_layers;  // Empty: the usual ones.
  bool norm_before_residual = false;
};

struct EagleHead {
  ModelSpec spec;
  Weights weights;
  std::vector<int> feature_layers;  // Of the target. The features are what enters them.
  std::vector<Token> target_ids;    // [spec.vocab_size]
};

std::vector<int> usual_feature_layers(const ModelSpec& target);

bool is_eagle_config(const std::filesystem::path& config_path);
EagleConfig read_eagle_config(const std::filesystem::path& config_path);
// Throws kModel unless the head fits the target.
EagleHead find_eagle_head(const EagleConfig& config, const TensorSource& source,
                          const ModelSpec& target, const Linear& target_embedding);

}  // namespace reasoning_core
