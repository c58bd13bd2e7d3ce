#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "backend/step_plan.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

// The model, written once over a Device's operations. CpuDevice documents them.
//
// Matrices, vectors and buffers are the device's own types, and nothing here looks inside them.
// Operations may be queued: only Device::finish() has to wait.
template <class Device>
class Transformer final : public Backend {
 public:
  Transformer(std::unique_ptr<Device> device, const ModelSpec& spec, const Weights& weights)
      : device_(std::move(device)),
        spec_(spec),
        embedding_(device_->load({&weights.embedding})),
        head_(weights.head ? device_->load({&*weights.head}) : embedding_),
        final_norm_(device_->load_vector(weights.final_norm)) {
    for (const LayerWeights& layer : weights.layers) layers_.push_back(load_layer(layer));
    if (weights.eagle) eagle_ = load_eagle(*weights.eagle);
    device_->finish_loading([this](int rows, int outputs) { reserve_buffers(rows, outputs); });
  }

  BackendInfo info() const override { return device_->info(); }
  StepResult& wait() override { return device_->finish(); }
  void abandon() override { abandoned_ = true; }
  std::byte* host_address(Slot slot) const override { return device_->host_address(slot); }
  std::unique_ptr<PageCopier> new_copier() const override { return device_->new_copier(); }

  void launch(const Step& step) override {
    plan_.build(step, device_->task_limits(), spec_.layers);
    int rows = count_of(plan_.rows);
    reserve_buffers(rows, plan_.sampled_rows);
    device_->begin(plan_);
    device_->embed(embedding_, attention_input());
    if (eagle_) read_hidden_states(*eagle_, step, rows);
    for (int index = 0; index < spec_.layers; ++index) {
      if (abandoned_) fail(ErrorCode::kState, "the engine was closed during a step");
      device_->tap(index, residual_);
      write_kv(index, rows);
      if (index == spec_.layers - 1) rows = plan_.output_rows;
      attend_and_feed_forward(index, rows);
    }
    device_->tap(spec_.layers, residual_);
    sample(plan_.sampled_rows);
    device_->submit();
  }

 private:
  using Matrix = typename Device::Matrix;
  using Vector = typename Device::Vector;
  using Buffer = typename Device::Buffer;
  using Operand = typename Device::Operand;
  static constexpr int kLogitRows = Device::kLogitRows;

  struct Layer {
    Vector attention_norm;
    Matrix qkv;
    Vector query_norm, key_norm;  // Empty if the family has none.
    Matrix output;
    Vector mlp_norm;
    Matrix gate_up;
    Matrix down;
  };

  // See EagleWeights.
  struct Eagle {
    int feature_size;
    Matrix fuse;
    Vector hidden_norm;
    Matrix qkv;
    std::optional<Matrix> identity;  // If the residual stream starts after the norm.
  };

  Eagle load_eagle(const EagleWeights& weights) {
    const Linear identity{Tensor::identity(spec_.hidden_size), std::nullopt};
    return {
        weights.fuse.weight.columns, device_->load({&weights.fuse}),
        device_->load_vector(weights.hidden_norm),
        device_->load({&weights.query, &weights.key, &weights.value}),
        weights.norm_before_residual ? std::optional(device_->load({&identity})) : std::nullopt};
  }

  Layer load_layer(const LayerWeights& weights) {
    const auto optional = [&](const std::optional<Tensor>& tensor) {
      return tensor ? device_->load_vector(*tensor) : Vector{};
    };
    return {device_->load_vector(weights.attention_norm),
            device_->load({&weights.query, &weights.key, &weights.value}),
            optional(weights.query_norm),
            optional(weights.key_norm),
            device_->load({&weights.output}),
            device_->load_vector(weights.mlp_norm),
            device_->load_gated(weights.gate, weights.up),
            device_->load({&weights.down})};
  }

  void reserve_buffers(int rows, int outputs) {
    device_->reserve(residual_, rows, spec_.hidden_size);
    device_->reserve(normed_, rows, spec_.hidden_size);
    device_->reserve(qkv_, rows, spec_.query_size() + 2 * spec_.kv_size());
    device_->reserve(attended_, rows, spec_.query_size());
    device_->reserve(hidden_, rows, spec_.mlp_size);
    device_->reserve(logits_, std::min(outputs, kLogitRows), spec_.vocab_size);
    if (!eagle_) return;
    device_->reserve(embedded_, rows, spec_.hidden_size);
    device_->reserve(features_, rows, eagle_->feature_size);
  }

  Buffer& attention_input() { return eagle_ ? embedded_ : residual_; }

  void read_hidden_states(const Eagle& eagle, const Step& step, int rows) {
    if (rows == 0) return;
    if (step.inputs_are_features) {
      device_->read_inputs(features_);
      device_->matmul(features_, rows, eagle.fuse, residual_);
    } else {
      device_->read_inputs(residual_);
    }
  }

  void add_hidden_states_to_qkv(const Eagle& eagle, int rows) {
    device_->rms_norm(residual_, 0, rows, eagle.hidden_norm, normed_);
    device_->matmul_add(normed_, rows, eagle.qkv, qkv_);
    if (eagle.identity) device_->matmul(normed_, rows, *eagle.identity, residual_);
  }

  void write_kv(int index, int rows) {
    if (rows == 0) return;
    const Layer& layer = layers_[index];
    device_->rms_norm(attention_input(), 0, rows, layer.attention_norm, normed_);
    device_->matmul(normed_, rows, layer.qkv, qkv_);
    if (eagle_) add_hidden_states_to_qkv(*eagle_, rows);
    device_->rope_and_write_kv(index, layer.query_norm, layer.key_norm, qkv_);
  }

  void attend_and_feed_forward(int index, int rows) {
    if (rows == 0) return;
    const Layer& layer = layers_[index];
    device_->attend(index, plan_.attention(rows), qkv_, attended_);
    device_->matmul_add(attended_, rows, layer.output, residual_);
    device_->rms_norm(residual_, 0, rows, layer.mlp_norm, normed_);
    device_->matmul_swiglu(normed_, rows, layer.gate_up, hidden_);
    device_->matmul_add(hidden_, rows, layer.down, residual_);
  }

  void sample(int rows) {
    for (int first = 0; first < rows; first += kLogitRows) {
      const int count = std::min(kLogitRows, rows - first);
      device_->rms_norm(residual_, first, count, final_norm_, normed_);
      device_->matmul(normed_, count, head_, logits_);
      device_->sample(logits_, first, count);
    }
  }

  std::unique_ptr<Device> device_;
  ModelSpec spec_;
  Matrix embedding_;
  Matrix head_;
  Vector final_norm_;
  std::vector<Layer> layers_;
  std::optional<Eagle> eagle_;

  StepPlan plan_;
  Buffer residual_;   // [rows, hidden_size]
  Operand normed_;    // [rows, hidden_size]
  Buffer qkv_;        // [rows, query_size + 2 * kv_size]
  Operand attended_;  // [rows, query_size]
  Operand hidden_;    // [rows, mlp_size]
  Buffer logits_;     // [kLogitRows, vocab_size]
  Buffer embedded_;   // [rows, hidden_size], in an EAGLE head
  Operand features_;  // [rows, feature_size], the same
  std::atomic<bool> abandoned_{false};
};

}  // namespace reasoning_core
