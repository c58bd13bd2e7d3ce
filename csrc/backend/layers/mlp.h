#pragma once

#include "backend/layers/parts.h"
#include "backend/layers/workspace.h"

namespace reasoning_core {

// A dense feed-forward network, which computes down(activation(gate(x), up(x))).
template <Device D>
class Mlp final : public FeedForward<D> {
 public:
  Mlp(Workspace<D>& work, const MlpSpec& spec, const MlpWeights& weights)
      : work_(&work),
        activation_(spec.activation),
        gate_up_(activation_.kind == Activation::Kind::kGated
                     ? work.device->load_gated(weights.gate, weights.up)
                     : work.device->load({&weights.up})),
        down_(work.device->load({&weights.down})),
        activated_(work.operands.of(Use::kActivated, spec.size)) {}

  void add_output(int rows, float multiplier, typename D::Buffer& out) override {
    add_gated_output(rows, multiplier, nullptr, out);
  }

  // If there are `gates`, each row's output is multiplied by the sigmoid of its one.
  void add_gated_output(int rows, float multiplier, const typename D::Buffer* gates,
                        typename D::Buffer& out) {
    D& device = *work_->device;
    device.matmul_activate(work_->normed, rows, gate_up_, activation_, *activated_);
    if (gates) device.gate(*activated_, rows, *gates, Gating::kSigmoid);
    device.matmul_add(*activated_, rows, down_, multiplier, out);
  }

 private:
  Workspace<D>* work_;
  Activation activation_;
  typename D::Matrix gate_up_, down_;
  typename D::Operand* activated_;
};

}  // namespace reasoning_core
