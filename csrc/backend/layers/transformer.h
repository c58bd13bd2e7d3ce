#pragma once

#include <vector>

#include "backend/layers/layer.h"
#include "backend/layers/network.h"
#include "backend/layers/output_head.h"

namespace reasoning_core {

// A decoder-only language model of any family, written once for every device.
template <Device D>
class Transformer final : public Network {
 public:
  Transformer(Workspace<D>& workspace, const ModelSpec& spec, const Weights& weights)
      : work_(&workspace),
        embedding_(device().load({&weights.embedding})),
        embedding_multiplier_(spec.embedding_multiplier),
        head_(work(), spec, weights, embedding_) {
    for (int index = 0; index < spec.layer_count(); ++index)
      layers_.emplace_back(work(), index, spec.layers[index], weights.layers[index]);
  }

 private:
  Workspace<D>& work() { return *work_; }
  D& device() { return *work_->device; }

  void reserve(int /*rows*/, int sampled_rows) override { head_.reserve(sampled_rows); }

  void forward(const StepPlan& plan) override {
    const int rows = count_of(plan.rows);
    const int layers = count_of(layers_);
    device().embed(embedding_, embedding_multiplier_, work().residual);
    if (work().embedded && rows > 0) device().to_operand(work().residual, rows, *work().embedded);
    for (int index = 0; index < layers; ++index) {
      work().check_not_abandoned();
      device().tap(index, work().residual);
      // Once the last layer has cached them, rows that nobody samples have nothing more to give.
      layers_[index].run(rows, index + 1 < layers ? rows : plan.output_rows);
    }
    device().tap(layers, work().residual);
    head_.sample(plan.sampled_rows);
  }

  Workspace<D>* work_;
  typename D::Matrix embedding_;
  float embedding_multiplier_;
  OutputHead<D> head_;
  std::vector<Layer<D>> layers_;
};

}  // namespace reasoning_core
