#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "backend/layers/workspace.h"

namespace reasoning_core {

// The end of a model: the final norm, the output matrix, and sampling from the logits.
template <Device D>
class OutputHead {
 public:
  // A model without an output matrix of its own uses `embedding`.
  OutputHead(Workspace<D>& work, const ModelSpec& spec, const Weights& weights,
             const typename D::Matrix& embedding)
      : work_(&work),
        vocab_size_(spec.vocab_size),
        cap_(spec.logit_cap),
        matrix_(weights.head ? work.device->load({&*weights.head}) : embedding) {
    // The logits are linear in the norm's weights, so their multiplier costs nothing there.
    norm_ = work.load_vector(weights.final_norm, spec.logit_multiplier);
  }

  void reserve(int rows) {
    work_->device->reserve(logits_, std::min(rows, D::kLogitRows), vocab_size_);
  }

  // Serves the samples on the first `rows` of the residual stream.
  void sample(int rows) {
    D& device = *work_->device;
    for (int first = 0; first < rows; first += D::kLogitRows) {
      const int count = std::min(D::kLogitRows, rows - first);
      device.rms_norm(work_->residual, first, count, norm_, work_->norm_epsilon, work_->normed);
      device.matmul(work_->normed, count, matrix_, logits_);
      if (cap_ > 0) device.soft_cap(logits_, count, cap_);
      device.sample(logits_, first, count);
    }
  }

 private:
  Workspace<D>* work_;
  int vocab_size_;
  float cap_;
  typename D::Matrix matrix_;
  typename D::Vector norm_{};
  typename D::Buffer logits_;  // [kLogitRows, vocab_size]
};

}  // namespace reasoning_core
