#pragma once

#include <optional>

#include "backend/layers/attention_mixer.h"
#include "backend/layers/mlp.h"
#include "backend/layers/network.h"
#include "backend/layers/output_head.h"

namespace reasoning_core {

// An EAGLE-3 head, built from the same pieces as a Transformer's layer.
//
// Its residual stream starts from a hidden state in Step::inputs, and not from the token. The
// token's embedding reaches only the attention, whose projections read both.
template <Device D>
class EagleModel final : public Network {
 public:
  EagleModel(Workspace<D>& workspace, const ModelSpec& spec, const Weights& weights,
             const EagleWeights& eagle)
      : work_(&workspace),
        embedding_(device().load({&weights.embedding})),
        head_(work(), spec, weights, embedding_),
        embedding_norm_(work().load_vector(weights.layers[0].mixer_norm)),
        attention_(work(), 0, std::get<AttentionSpec>(spec.layers[0].mixer),
                   std::get<AttentionWeights>(weights.layers[0].mixer)),
        mlp_norm_(work().load_vector(weights.layers[0].feed_forward_norm)),
        mlp_(work(), std::get<MlpSpec>(spec.layers[0].feed_forward),
             std::get<MlpWeights>(weights.layers[0].feed_forward)),
        feature_size_(eagle.fuse.weight.columns),
        fuse_(device().load({&eagle.fuse})),
        hidden_norm_(work().load_vector(eagle.hidden_norm)),
        hidden_qkv_(device().load({&eagle.query, &eagle.key, &eagle.value})) {
    const Linear identity{Tensor::identity(spec.hidden_size)};
    if (eagle.norm_before_residual) identity_ = device().load({&identity});
  }

 private:
  Workspace<D>& work() { return *work_; }
  D& device() { return *work_->device; }

  void reserve(int rows, int sampled_rows) override {
    head_.reserve(sampled_rows);
    device().reserve(embedded_, rows, work().hidden_size);
    device().reserve(features_, rows, feature_size_);
  }

  void forward(const StepPlan& plan) override {
    const int rows = count_of(plan.rows);
    work().check_not_abandoned();
    if (rows == 0) return;
    device().embed(embedding_, 1, embedded_);
    read_hidden_states(*plan.step, rows);
    device().tap(0, work().residual);
    write_cache(rows);
    if (plan.output_rows == 0) return;
    attention_.add_output(plan.output_rows, 1, work().residual);
    work().normalise(plan.output_rows, mlp_norm_);
    mlp_.add_output(plan.output_rows, 1, work().residual);
    device().tap(1, work().residual);
    head_.sample(plan.sampled_rows);
  }

  // The target's features are three hidden states, which are fused into one.
  void read_hidden_states(const Step& step, int rows) {
    if (step.inputs_are_features) {
      device().read_inputs(features_);
      device().matmul(features_, rows, fuse_, work().residual);
    } else {
      device().read_inputs(work().residual);
    }
  }

  // A projection of [embedding, hidden state] is computed as the sum of two products.
  void write_cache(int rows) {
    work().normalise(embedded_, rows, embedding_norm_);
    auto& qkv = attention_.project(rows);
    work().normalise(rows, hidden_norm_);
    device().matmul_add(work().normed, rows, hidden_qkv_, 1, qkv);
    if (identity_) {
      const typename D::Matrix& identity = *identity_;
      device().matmul(work().normed, rows, identity, work().residual);
    }
    attention_.store_kv(rows);
  }

  Workspace<D>* work_;
  typename D::Matrix embedding_;
  OutputHead<D> head_;
  typename D::Vector embedding_norm_;
  AttentionMixer<D> attention_;
  typename D::Vector mlp_norm_;
  Mlp<D> mlp_;
  int feature_size_;
  typename D::Matrix fuse_;
  typename D::Vector hidden_norm_;
  typename D::Matrix hidden_qkv_;
  // Some heads start the residual stream after the norm. This matrix copies the operand back.
  std::optional<typename D::Matrix> identity_;
  typename D::Buffer embedded_;   // [rows, hidden_size]
  typename D::Operand features_;  // [rows, feature_size_]
};

}  // namespace reasoning_core
