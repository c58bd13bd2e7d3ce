#pragma once

#include <optional>
#include <vector>

#include "backend/layers/mlp.h"
#include "backend/layers/parts.h"
#include "backend/layers/workspace.h"

namespace reasoning_core {

// A mixture of experts. A step reads each chosen expert once, for all the rows that chose it. Every
// route has a row of its own until the end, so no row's bits depend on where other rows went.
template <Device D>
class Experts final : public FeedForward {
 public:
  Experts(Workspace<D>& work, const ExpertsSpec& spec, const ExpertsWeights& weights)
      : work_(&work),
        routing_(spec.routing),
        router_(work.device->load({&weights.router})),
        selection_bias_(work.load_vector(weights.selection_bias)),
        gate_up_(work.device->load_gated_set(each(weights, &MlpWeights::gate),
                                             each(weights, &MlpWeights::up))),
        down_(work.device->load_set(each(weights, &MlpWeights::down))),
        logits_(work.buffers.of(Use::kRouterLogits, routing_.experts)),
        activated_(work.operands.of(Use::kActivated, spec.size, routing_.chosen)),
        outputs_(work.buffers.of(Use::kExpertOutputs, work.hidden_size, routing_.chosen)) {
    if (weights.shared) shared_.emplace(work, MlpSpec{.size = spec.shared_size}, *weights.shared);
  }

  void add_output(int rows, float multiplier) override {
    D& device = *work_->device;
    device.matmul(work_->normed, rows, router_, *logits_);
    device.route(*logits_, rows, routing_, selection_bias_);
    device.experts_swiglu(work_->normed, gate_up_, *activated_);
    device.experts_matmul(*activated_, down_, *outputs_);
    device.combine(*outputs_, multiplier, work_->residual);
    if (shared_) shared_->add_output(rows, multiplier);
  }

 private:
  static std::vector<const Linear*> each(const ExpertsWeights& weights, Linear MlpWeights::* part) {
    std::vector<const Linear*> matrices;
    matrices.reserve(weights.routed.size());
    for (const MlpWeights& expert : weights.routed) matrices.push_back(&(expert.*part));
    return matrices;
  }

  Workspace<D>* work_;
  RoutingSpec routing_;
  typename D::Matrix router_;
  typename D::Vector selection_bias_;
  typename D::MatrixSet gate_up_, down_;
  typename D::Buffer* logits_;      // [rows, experts]
  typename D::Operand* activated_;  // [routes, size]
  typename D::Buffer* outputs_;     // [routes, hidden_size]
  std::optional<Mlp<D>> shared_;
};

}  // namespace reasoning_core
