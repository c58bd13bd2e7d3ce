#pragma once

#include <memory>
#include <variant>

#include "backend/layers/attention_mixer.h"
#include "backend/layers/experts.h"
#include "backend/layers/latent_mixer.h"
#include "backend/layers/mlp.h"

namespace reasoning_core {

// One layer: a norm and a mixer, and then a norm and a feed-forward network. This is the one place
// that turns the kinds in a LayerSpec into code, so a new kind of part gets an overload here.
template <Device D>
class Layer {
 public:
  Layer(Workspace<D>& work, int index, const LayerSpec& spec, const LayerWeights& weights)
      : work_(&work), residual_multiplier_(spec.residual_multiplier) {
    std::visit([&](const auto& kind) { this->load_mixer(index, kind, weights); }, spec.mixer);
    if (mixer_) mixer_norm_ = work.load_vector(weights.mixer_norm);
    std::visit([&](const auto& kind) { this->load_feed_forward(kind, weights); },
               spec.feed_forward);
    if (feed_forward_) feed_forward_norm_ = work.load_vector(weights.feed_forward_norm);
  }

  // All `rows` write to the pages, and the first `output_rows` of them go through the whole layer.
  void run(int rows, int output_rows) {
    if (mixer_ && rows > 0) {
      work_->normalise(rows, mixer_norm_);
      mixer_->write_cache(rows);
    }
    if (output_rows == 0) return;
    if (mixer_) mixer_->add_output(output_rows, residual_multiplier_);
    if (feed_forward_) {
      work_->normalise(output_rows, feed_forward_norm_);
      feed_forward_->add_output(output_rows, residual_multiplier_);
    }
  }

 private:
  void load_mixer(int /*index*/, Absent /*spec*/, const LayerWeights& /*weights*/) {}
  void load_mixer(int index, const AttentionSpec& spec, const LayerWeights& weights) {
    mixer_ = std::make_unique<AttentionMixer<D>>(*work_, index, spec,
                                                 std::get<AttentionWeights>(weights.mixer));
  }
  void load_mixer(int index, const LatentAttentionSpec& spec, const LayerWeights& weights) {
    mixer_ = std::make_unique<LatentMixer<D>>(*work_, index, spec,
                                              std::get<LatentAttentionWeights>(weights.mixer));
  }

  void load_feed_forward(Absent /*spec*/, const LayerWeights& /*weights*/) {}
  void load_feed_forward(const MlpSpec& spec, const LayerWeights& weights) {
    feed_forward_ =
        std::make_unique<Mlp<D>>(*work_, spec, std::get<MlpWeights>(weights.feed_forward));
  }
  void load_feed_forward(const ExpertsSpec& spec, const LayerWeights& weights) {
    feed_forward_ =
        std::make_unique<Experts<D>>(*work_, spec, std::get<ExpertsWeights>(weights.feed_forward));
  }

  Workspace<D>* work_;
  float residual_multiplier_;
  typename D::Vector mixer_norm_{}, feed_forward_norm_{};
  // A part that the layer lacks is null.
  std::unique_ptr<Mixer> mixer_;
  std::unique_ptr<FeedForward> feed_forward_;
};

}  // namespace reasoning_core
