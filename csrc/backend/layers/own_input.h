#pragma once

#include <cmath>
#include <numbers>

#include "backend/layers/workspace.h"

namespace reasoning_core {

// The part of a layer that reads an embedding of the layer's own; see OwnInputWeights. The residual
// stream gates that input, and gets the normalised result.
template <Device D>
class OwnInput {
 public:
  OwnInput(Workspace<D>& work, int size, const OwnInputWeights& weights)
      : work_(&work),
        embedding_multiplier_(std::sqrt(static_cast<float>(size)) * kHalfOfSum),
        table_(work.device->load({&weights.embedding})),
        projection_(work.device->load({&weights.projection})),
        gate_(work.device->load({&weights.gate})),
        output_(work.device->load({&weights.output})),
        projection_norm_(work.load_vector(weights.projection_norm, kHalfOfSum)),
        output_norm_(work.load_vector(weights.output_norm)),
        input_(work.buffers.of(Use::kLatent, size)),
        product_(work.buffers.of(Use::kGates, size)),
        gated_(work.operands.of(Use::kActivated, size)),
        result_(work.buffers.of(Use::kPartOutput, work.hidden_size)) {
    work.embedded = work.operands.of(Use::kEmbedded, work.hidden_size);
  }

  void add_output(int rows) {
    D& device = *work_->device;
    device.embed(table_, embedding_multiplier_, *input_);
    device.matmul(*work_->embedded, rows, projection_, *product_);
    // The model divides the projection by the root of its width, which only the epsilon notices.
    device.add_rms_norm(*product_, rows, projection_norm_,
                        work_->norm_epsilon * static_cast<float>(work_->hidden_size), *input_);
    device.to_operand(*input_, rows, *gated_);

    device.to_operand(work_->residual, rows, work_->normed);
    device.matmul(work_->normed, rows, gate_, *product_);
    device.gate(*gated_, rows, *product_, Gating::kGelu);
    device.matmul(*gated_, rows, output_, *result_);
    device.add_rms_norm(*result_, rows, output_norm_, work_->norm_epsilon, work_->residual);
  }

 private:
  // This keeps the sum of the input's two terms as large as either.
  static constexpr float kHalfOfSum = 1 / std::numbers::sqrt2_v<float>;

  Workspace<D>* work_;
  float embedding_multiplier_;
  typename D::Matrix table_, projection_, gate_, output_;
  typename D::Vector projection_norm_, output_norm_;
  typename D::Buffer *input_, *product_;  // [rows, size]
  typename D::Operand* gated_;            // [rows, size]
  typename D::Buffer* result_;            // [rows, hidden_size]
};

}  // namespace reasoning_core
