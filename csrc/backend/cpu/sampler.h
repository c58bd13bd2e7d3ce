#pragma once

#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/step.h"

namespace reasoning_core::cpu {

// Turns a row of logits into a SampleResult. Each thread has a sampler of its own, for its scratch
// memory. Nothing is sorted but the few tokens that top_k and top_logprobs keep.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocab_size);

  // `logits` is padded with -infinity to a multiple of kRowPadding.
  void run(const float* logits, const Sample& sample, SampleResult& result);

 private:
  // Returns the logits after penalties, biases and the mask.
  const float* adjusted(const float* logits, const Sample& sample);
  Token draw(float total_weight, const Sample& sample);
  // Leaves the `count` largest values in best_, in no order. Lower ids win ties.
  void select_best(const float* values, int count);

  const Kernels* kernels_;
  int vocab_size_;
  int padded_size_;
  std::vector<float> adjusted_;
  std::vector<float> weights_;
  std::vector<TokenLogprob> best_;
};

}  // namespace reasoning_core::cpu
