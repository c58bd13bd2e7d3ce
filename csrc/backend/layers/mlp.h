#pragma once

#include "backend/layers/parts.h"
#include "backend/layers/workspace.h"

namespace reasoning_core {

// A dense feed-forward network, which computes down(silu(gate(x)) * up(x)).
template <Device D>
class Mlp final : public FeedForward {
 public:
  Mlp(Workspace<D>& work, const MlpSpec& spec, const MlpWeights& weights)
      : work_(&work),
        gate_up_(work.device->load_gated(weights.gate, weights.up)),
        down_(work.device->load({&weights.down})),
        activated_(work.operands.of(Use::kActivated, spec.size)) {}

  void add_output(int rows, float multiplier) override {
    D& device = *work_->device;
    device.matmul_swiglu(work_->normed, rows, gate_up_, *activated_);
    device.matmul_add(*activated_, rows, down_, multiplier, work_->residual);
  }

 private:
  Workspace<D>* work_;
  typename D::Matrix gate_up_, down_;
  typename D::Operand* activated_;
};

}  // namespace reasoning_core
