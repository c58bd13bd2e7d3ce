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
class Experts final : public FeedForward<D> {
 public:
  Experts(Workspace<D>& work, int layer, const ExpertsSpec& spec, const ExpertsWeights& weights)
      : work_(&work),
        layer_(layer),
        routing_(spec.routing),
        activation_(spec.activation),
        router_(work.device->load({&weights.router})),
        selection_bias_(work.load_vector(weights.selection_bias)),
        gate_up_(activation_.kind == Activation::Kind::kGated
                     ? work.device->load_gated_set(each(weights, &MlpWeights::gate),
                                                   each(weights, &MlpWeights::up))
                     : work.device->load_set(each(weights, &MlpWeights::up))),
        down_(work.device->load_set(each(weights, &MlpWeights::down))),
        logits_(work.buffers.of(Use::kRouterLogits, routing_.experts)),
        activated_(work.operands.of(Use::kActivated, spec.size, routing_.chosen)),
        outputs_(work.buffers.of(Use::kExpertOutputs, work.hidden_size, routing_.chosen)) {
    if (weights.shared) shared_.emplace(work, spec.shared(), *weights.shared);
    if (weights.shared_gate) {
      shared_gate_ = work.device->load({&*weights.shared_gate});
      shared_gates_ = work.buffers.of(Use::kGates, 1);
    }
    if (weights.norms) load_norms(*weights.norms);
  }

  void add_output(int rows, float multiplier, typename D::Buffer& out) override {
    if (own_output_) {
      add_normalised_outputs(rows, out);
      return;
    }
    route(rows);
    add_routed(multiplier, out);
    add_shared(rows, multiplier, out);
  }

 private:
  void load_norms(const ExpertNorms& norms) {
    router_norm_ = work_->load_vector(norms.router_input,
                                      1 / std::sqrt(static_cast<float>(work_->hidden_size)));
    routed_input_norm_ = work_->load_vector(norms.routed_input);
    routed_output_norm_ = work_->load_vector(norms.routed_output);
    shared_output_norm_ = work_->load_vector(norms.shared_output);
    expert_scales_ = work_->load_vector(norms.expert_scales);
    own_output_ = work_->buffers.of(Use::kValues, work_->hidden_size);
  }

  void route(int rows) {
    work_->device->matmul(work_->normed, rows, router_, *logits_);
    work_->device->route(layer_, *logits_, rows, routing_, selection_bias_, expert_scales_);
  }

  void add_routed(float multiplier, typename D::Buffer& out) {
    D& device = *work_->device;
    device.experts_activate(work_->normed, gate_up_, activation_, *activated_);
    device.experts_matmul(*activated_, down_, *outputs_);
    device.combine(*outputs_, multiplier, out);
  }

  void add_shared(int rows, float multiplier, typename D::Buffer& out) {
    if (shared_gates_) work_->device->matmul(work_->normed, rows, shared_gate_, *shared_gates_);
    if (shared_) shared_->add_gated_output(rows, multiplier, shared_gates_, out);
  }

  // This is for ExpertsSpec::has_own_norms. Such a layer has a norm after the sum too, so `out` is
  // not the residual stream and there is no multiplier.
  void add_normalised_outputs(int rows, typename D::Buffer& out) {
    D& device = *work_->device;
    device.clear(*own_output_, rows);
    add_shared(rows, 1, *own_output_);
    device.add_rms_norm(*own_output_, rows, shared_output_norm_, work_->norm_epsilon, out);
    work_->normalise(rows, router_norm_);
    route(rows);
    work_->normalise(rows, routed_input_norm_);
    device.clear(*own_output_, rows);
    add_routed(1, *own_output_);
    device.add_rms_norm(*own_output_, rows, routed_output_norm_, work_->norm_epsilon, out);
  }

  static std::vector<const Linear*> each(const ExpertsWeights& weights, Linear MlpWeights::* part) {
    std::vector<const Linear*> matrices;
    matrices.reserve(weights.routed.size());
    for (const MlpWeights& expert : weights.routed) matrices.push_back(&(expert.*part));
    return matrices;
  }

  Workspace<D>* work_;
  int layer_;
  RoutingSpec routing_;
  Activation activation_;
  typename D::Matrix router_;
  typename D::Vector selection_bias_;
  typename D::MatrixSet gate_up_, down_;
  typename D::Buffer* logits_;      // [rows, experts]
  typename D::Operand* activated_;  // [routes, size]
  typename D::Buffer* outputs_;     // [routes, hidden_size]
  std::optional<Mlp<D>> shared_;
  // These two are used only if the shared expert has a gate.
  typename D::Matrix shared_gate_{};
  typename D::Buffer* shared_gates_ = nullptr;  // [rows, 1]
  // The rest are used only if the experts have their own norms.
  typename D::Vector router_norm_{}, routed_input_norm_{}, routed_output_norm_{},
      shared_output_norm_{}, expert_scales_{};
  typename D::Buffer* own_output_ = nullptr;  // [rows, hidden_size]
};

}  // namespace reasoning_core
