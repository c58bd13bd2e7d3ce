#pragma once

#include <vector>

#include "backend/layers/parts.h"
#include "backend/layers/workspace.h"

namespace reasoning_core {

// Latent attention, in the absorbed form that LatentAttentionSpec describes.
template <Device D>
class LatentMixer final : public Mixer<D> {
 public:
  LatentMixer(Workspace<D>& work, int layer, const LatentAttentionSpec& spec,
              const LatentAttentionWeights& weights)
      : work_(&work),
        layer_(layer),
        spec_(spec),
        latent_matrix_(work.device->load({&weights.latent})),
        latent_norm_(work.load_vector(weights.latent_norm)),
        query_matrix_(work.device->load({&weights.query})),
        key_matrices_(work.device->load_set(addresses(weights.keys))),
        value_matrices_(work.device->load_set(addresses(weights.values))),
        output_matrix_(work.device->load({&weights.output})),
        latents_(work.buffers.of(Use::kLatent, spec.absorbed.head_dim)),
        queries_(work.buffers.of(Use::kProjected, spec.query_size())),
        absorbed_(work.buffers.of(Use::kAbsorbed, spec.absorbed.query_size())),
        attended_(work.operands.of(Use::kAttended, spec.absorbed.heads * spec.absorbed.latent_dim)),
        values_(work.operands.of(Use::kValues, spec.output_size())) {
    if (!weights.query_down) return;
    bottleneck_matrix_ = work.device->load({&*weights.query_down});
    bottleneck_norm_ = work.load_vector(weights.query_norm);
    bottleneck_ = work.buffers.of(Use::kBottleneck, spec.query_rank);
    normed_bottleneck_ = work.operands.of(Use::kBottleneck, spec.query_rank);
  }

  void write_cache(int rows) override {
    D& device = *work_->device;
    device.matmul(work_->normed, rows, latent_matrix_, *latents_);
    device.rms_norm_in_place(*latents_, rows, 0, spec_.absorbed.latent_dim, latent_norm_,
                             spec_.norm_epsilon);
    device.rope_and_write_latent(layer_, *latents_);
  }

  void add_output(int rows, float multiplier, typename D::Buffer& out) override {
    D& device = *work_->device;
    device.matmul(query_inputs(rows), rows, query_matrix_, *queries_);
    device.matmul_heads(*queries_, rows, key_matrices_, *absorbed_);
    device.finish_latent_queries(layer_, rows, *queries_, *absorbed_);
    device.attend(layer_, rows, typename D::Vector{}, *absorbed_, *attended_);
    device.matmul_heads(*attended_, rows, value_matrices_, *values_);
    device.matmul_add(*values_, rows, output_matrix_, multiplier, out);
  }

 private:
  static std::vector<const Linear*> addresses(const std::vector<Linear>& heads) {
    std::vector<const Linear*> matrices;
    matrices.reserve(heads.size());
    for (const Linear& head : heads) matrices.push_back(&head);
    return matrices;
  }

  const typename D::Operand& query_inputs(int rows) {
    if (!bottleneck_) return work_->normed;
    D& device = *work_->device;
    device.matmul(work_->normed, rows, bottleneck_matrix_, *bottleneck_);
    device.rms_norm(*bottleneck_, 0, rows, bottleneck_norm_, spec_.norm_epsilon,
                    *normed_bottleneck_);
    return *normed_bottleneck_;
  }

  Workspace<D>* work_;
  int layer_;
  LatentAttentionSpec spec_;
  typename D::Matrix latent_matrix_;
  typename D::Vector latent_norm_;
  typename D::Matrix query_matrix_;
  typename D::MatrixSet key_matrices_, value_matrices_;
  typename D::Matrix output_matrix_;
  typename D::Buffer* latents_;    // [rows][latent, rotary key]
  typename D::Buffer* queries_;    // [rows][head][plain, rotary]
  typename D::Buffer* absorbed_;   // [rows][head][latent, rotary]
  typename D::Operand* attended_;  // [rows][head][latent]
  typename D::Operand* values_;    // [rows][head][value]
  // These four are used only if the queries have a bottleneck.
  typename D::Matrix bottleneck_matrix_{};
  typename D::Vector bottleneck_norm_{};
  typename D::Buffer* bottleneck_ = nullptr;
  typename D::Operand* normed_bottleneck_ = nullptr;
};

}  // namespace reasoning_core
