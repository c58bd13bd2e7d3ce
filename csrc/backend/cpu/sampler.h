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
  // Each filter is a floor on the weights, of which the largest is 1. `floor` is that of top_k and
  // min_p. A token is in top_p's nucleus if the heavier ones weigh less than `nucleus` together.
  struct Filters {
    float floor, nucleus;
  };
  Filters filters_for(float total_weight, const SamplingOptions& options);
  Token draw(const Filters& filters, const Sample& sample) const;
  // Draws a token from the adjusted logits, and gives it its processed log-probability if asked.
  void choose(const float* logits, float peak, float total_weight, const Sample& sample,
              SampleResult& result);
  // Fills in the result's processed values. `logprob` gives that of any token.
  template <class Logprob>
  void report_processed(const float* scores, const Sample& sample, const Logprob& logprob,
                        SampleResult& result);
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
