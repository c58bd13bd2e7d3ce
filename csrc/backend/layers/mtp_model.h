#pragma once

#include "backend/layers/layer.h"
#include "backend/layers/network.h"
#include "backend/layers/output_head.h"

namespace reasoning_core {

// A head for multi-token prediction, which model/mtp.h describes. It is one ordinary layer, whose
// residual stream starts from the token's embedding and from a hidden state in Step::inputs.
template <Device D>
class MtpModel final : public Network {
 public:
  MtpModel(Workspace<D>& workspace, const ModelSpec& spec, const Weights& weights,
           const MtpWeights& mtp)
      : work_(&workspace),
        embedding_(device().load({&weights.embedding})),
        head_(work(), spec, weights, embedding_),
        layer_(work(), 0, spec.layers[0], weights.layers[0]),
        target_final_norm_(work().load_vector(mtp.target_final_norm)),
        own_final_norm_(work().load_vector(weights.final_norm)),
        embedding_norm_(work().load_vector(mtp.embedding_norm)),
        hidden_norm_(work().load_vector(mtp.hidden_norm)),
        from_embedding_(device().load({&mtp.from_embedding})),
        from_hidden_(device().load({&mtp.from_hidden})) {}

 private:
  Workspace<D>& work() { return *work_; }
  D& device() { return *work_->device; }

  void reserve(int rows, int sampled_rows) override {
    head_.reserve(sampled_rows);
    device().reserve(input_, rows, work().hidden_size);
  }

  void forward(const StepPlan& plan) override {
    const int rows = count_of(plan.rows);
    work().check_not_abandoned();
    if (rows == 0) return;
    start_residual(*plan.step, rows);
    device().tap(0, work().residual);
    layer_.run(rows, plan.output_rows);
    device().tap(1, work().residual);
    head_.sample(plan.sampled_rows);
  }

  void start_residual(const Step& step, int rows) {
    device().embed(embedding_, 1, input_);
    work().normalise(input_, rows, embedding_norm_);
    device().matmul(work().normed, rows, from_embedding_, work().residual);
    // The inputs were tapped before the final norm of the model that they came from.
    device().read_inputs(input_);
    device().rms_norm_in_place(input_, rows, 0, work().hidden_size,
                               step.inputs_are_features ? target_final_norm_ : own_final_norm_,
                               work().norm_epsilon);
    work().normalise(input_, rows, hidden_norm_);
    device().matmul_add(work().normed, rows, from_hidden_, 1, work().residual);
  }

  Workspace<D>* work_;
  typename D::Matrix embedding_;
  OutputHead<D> head_;
  Layer<D> layer_;
  typename D::Vector target_final_norm_, own_final_norm_, embedding_norm_, hidden_norm_;
  typename D::Matrix from_embedding_, from_hidden_;
  typename D::Buffer input_;  // [rows, hidden_size]
};

}  // namespace reasoning_core
