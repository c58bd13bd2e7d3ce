#pragma once

#include <memory>
#include <variant>

#include "backend/layers/attention_mixer.h"
#include "backend/layers/experts.h"
#include "backend/layers/latent_mixer.h"
#include "backend/layers/mlp.h"
#include "backend/layers/own_input.h"
#include "backend/layers/recurrent_mixer.h"

namespace reasoning_core {

// One layer: a mixer and then a feed-forward network, each with its norms. This is the one place
// that turns the kinds in a LayerSpec into code, so a new kind of part gets an overload here.
template <Device D>
class Layer {
 public:
  Layer(Workspace<D>& work, int index, const LayerSpec& spec, const LayerWeights& weights)
      : work_(&work),
        residual_multiplier_(spec.residual_multiplier),
        norms_(spec.norms),
        mixer_norm_(work.load_vector(weights.mixer_norm)),
        feed_forward_norm_(work.load_vector(weights.feed_forward_norm)),
        mixer_output_norm_(work.load_vector(weights.mixer_output_norm, residual_multiplier_)),
        feed_forward_output_norm_(
            work.load_vector(weights.feed_forward_output_norm, residual_multiplier_)),
        stream_scale_(weights.stream_scale ? weights.stream_scale->floats().front() : 1) {
    std::visit([&](const auto& kind) { this->load_mixer(index, kind, weights); }, spec.mixer);
    std::visit([&](const auto& kind) { this->load_feed_forward(index, kind, weights); },
               spec.feed_forward);
    if (weights.own_input) own_input_.emplace(work, spec.own_input_size, *weights.own_input);
    if (norms_.outputs) part_output_ = work.buffers.of(Use::kPartOutput, work.hidden_size);
  }

  // All `rows` write to the pages, and the first `output_rows` of them go through the whole layer.
  void run(int rows, int output_rows) {
    if (mixer_ && rows > 0) {
      read_input(rows, mixer_norm_);
      mixer_->write_cache(rows);
    }
    if (output_rows == 0) return;
    if (mixer_) add_output(*mixer_, output_rows, mixer_output_norm_);
    if (feed_forward_) {
      read_input(output_rows, feed_forward_norm_);
      add_output(*feed_forward_, output_rows, feed_forward_output_norm_);
    }
    if (own_input_) own_input_->add_output(output_rows);
    if (stream_scale_ != 1) work_->device->scale(work_->residual, output_rows, stream_scale_);
  }

 private:
  void read_input(int rows, typename D::Vector norm) {
    if (norms_.inputs) {
      work_->normalise(rows, norm);
    } else {
      work_->device->to_operand(work_->residual, rows, work_->normed);
    }
  }

  template <class Part>
  void add_output(Part& part, int rows, typename D::Vector norm) {
    if (!norms_.outputs) {
      part.add_output(rows, residual_multiplier_, work_->residual);
      return;
    }
    work_->device->clear(*part_output_, rows);
    part.add_output(rows, 1, *part_output_);
    work_->device->add_rms_norm(*part_output_, rows, norm, work_->norm_epsilon, work_->residual);
  }

  void load_mixer(int /*index*/, Absent /*spec*/, const LayerWeights& /*weights*/) {}
  void load_mixer(int index, const AttentionSpec& spec, const LayerWeights& weights) {
    mixer_ = std::make_unique<AttentionMixer<D>>(*work_, index, spec,
                                                 std::get<AttentionWeights>(weights.mixer));
  }
  void load_mixer(int index, const LatentAttentionSpec& spec, const LayerWeights& weights) {
    mixer_ = std::make_unique<LatentMixer<D>>(*work_, index, spec,
                                              std::get<LatentAttentionWeights>(weights.mixer));
  }

  void load_mixer(int index, const RecurrentSpec& spec, const LayerWeights& weights) {
    mixer_ = std::make_unique<RecurrentMixer<D>>(*work_, index, spec,
                                                 std::get<RecurrentWeights>(weights.mixer));
  }

  void load_feed_forward(int /*index*/, Absent /*spec*/, const LayerWeights& /*weights*/) {}
  void load_feed_forward(int /*index*/, const MlpSpec& spec, const LayerWeights& weights) {
    feed_forward_ =
        std::make_unique<Mlp<D>>(*work_, spec, std::get<MlpWeights>(weights.feed_forward));
  }
  void load_feed_forward(int index, const ExpertsSpec& spec, const LayerWeights& weights) {
    feed_forward_ = std::make_unique<Experts<D>>(*work_, index, spec,
                                                 std::get<ExpertsWeights>(weights.feed_forward));
  }

  Workspace<D>* work_;
  float residual_multiplier_;
  LayerNorms norms_;
  typename D::Vector mixer_norm_, feed_forward_norm_, mixer_output_norm_, feed_forward_output_norm_;
  float stream_scale_;
  // A part that the layer lacks is null.
  std::unique_ptr<Mixer<D>> mixer_;
  std::unique_ptr<FeedForward<D>> feed_forward_;
  std::optional<OwnInput<D>> own_input_;
  // A part's output waits here for its norm.
  typename D::Buffer* part_output_ = nullptr;
};

}  // namespace reasoning_core
