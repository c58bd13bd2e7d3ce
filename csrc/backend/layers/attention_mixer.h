#pragma once

#include <vector>

#include "backend/key_smoothing.h"
#include "backend/layers/parts.h"
#include "backend/layers/workspace.h"

namespace reasoning_core {

// Grouped-query attention over the pages. The device knows the shape of each layer's heads.
template <Device D>
class AttentionMixer final : public Mixer<D> {
 public:
  AttentionMixer(Workspace<D>& work, int layer, const AttentionSpec& spec,
                 const AttentionWeights& weights)
      : work_(&work),
        layer_(layer),
        spec_(spec),
        qkv_matrix_(spec.kv_source
                        ? work.device->load({&weights.query})
                        : work.device->load({&weights.query, &weights.key, &weights.value})),
        output_matrix_(work.device->load({&weights.output})),
        sinks_(work.load_vector(weights.sinks)),
        qkv_(work.buffers.of(Use::kProjected, spec.query_size() + 2 * spec.kv_size())),
        attended_(work.operands.of(Use::kAttended, spec.query_size())) {
    D& device = *work.device;
    if (weights.key.bias && subtracts_key_bias(spec, device.kv_format()))
      device.load_key_bias(layer, weights.key.bias->floats());
    if (weights.gate) {
      gate_matrix_ = device.load({&*weights.gate});
      gates_ = work.buffers.of(Use::kGates, spec.query_size());
    }
    if (spec.kv_source) query_norm_ = work.load_vector(weights.query_norm);
    if (!weights.query_norm || !weights.key_norm) return;
    std::vector<float> query_norm = weights.query_norm->floats();
    std::vector<float> key_norm = weights.key_norm->floats();
    if (balances_key_norm(spec, device.kv_format())) balance_norms(spec, query_norm, key_norm);
    query_norm_ = device.load_vector(query_norm);
    key_norm_ = device.load_vector(key_norm);
  }

  void write_cache(int rows) override {
    project(rows);
    store_kv(rows);
  }

  void add_output(int rows, float multiplier, typename D::Buffer& out) override {
    D& device = *work_->device;
    device.attend(layer_, rows, sinks_, *qkv_, *attended_);
    if (gates_) {
      device.matmul(work_->normed, rows, gate_matrix_, *gates_);
      device.gate(*attended_, rows, *gates_, Gating::kSigmoid);
    }
    device.matmul_add(*attended_, rows, output_matrix_, multiplier, out);
  }

  // These are the two halves of write_cache(). Between them, a caller may add to the queries, keys
  // and values, which project() returns.
  typename D::Buffer& project(int rows) {
    work_->device->matmul(work_->normed, rows, qkv_matrix_, *qkv_);
    return *qkv_;
  }
  void store_kv(int rows) {
    D& device = *work_->device;
    if (!spec_.qk_norm_spans_heads) {
      device.rope_and_write_kv(layer_, query_norm_, key_norm_, *qkv_);
      return;
    }
    const int queries = spec_.query_size();
    device.rms_norm_in_place(*qkv_, rows, 0, queries, query_norm_, work_->norm_epsilon);
    device.rms_norm_in_place(*qkv_, rows, queries, spec_.kv_size(), key_norm_, work_->norm_epsilon);
    device.rope_and_write_kv(layer_, typename D::Vector{}, typename D::Vector{}, *qkv_);
  }

 private:
  Workspace<D>* work_;
  int layer_;
  AttentionSpec spec_;
  typename D::Matrix qkv_matrix_;
  typename D::Vector query_norm_{}, key_norm_{};
  typename D::Matrix output_matrix_;
  typename D::Vector sinks_;
  typename D::Buffer* qkv_;
  typename D::Operand* attended_;
  // These two are used only if the attention is gated.
  typename D::Matrix gate_matrix_{};
  typename D::Buffer* gates_ = nullptr;
};

}  // namespace reasoning_core
