#include "backend/cuda/recurrence.h"

namespace reasoning_core::cuda {

Recurrence::Recurrence(const ModelSpec& spec) : spec_(&spec), layers_(spec.layers.size()) {
  for (const LayerSpec& layer : spec.layers) {
    if (!layer.recurrent()) continue;
    channels_ = std::max(channels_, layer.recurrent()->channels());
    value_size_ = std::max(value_size_, layer.recurrent()->value_size());
  }
}

void Recurrence::load(int layer, const RecurrentLayout& layout, int lanes,
                      const RecurrentVectors& vectors, Packer& packer) {
  layers_[layer] =
      packer.upload(std::vector{RecurrentLayer{.spec = *spec_->layers[layer].recurrent(),
                                               .layout = layout,
                                               .lanes = lanes,
                                               .taps = packer.upload(vectors.taps),
                                               .tap_biases = packer.upload(vectors.tap_biases),
                                               .rates = packer.upload(vectors.rates),
                                               .decay_biases = packer.upload(vectors.decay_biases),
                                               .skips = packer.upload(vectors.skips),
                                               .norm = packer.upload(vectors.norm)}});
}

void Recurrence::reserve(int rows) {
  convolved_.grow_to(sizeof(float) * rows * channels_);
  mixed_.grow_to(sizeof(float) * rows * value_size_);
}

void Recurrence::add_to_upload(const RecurrencePlan& plan, StepIo& io) {
  chunks_ = io.add_list(plan.chunks);
  links_ = io.add_list(plan.links);
  chains_ = io.add_list(plan.chains);
}

void Recurrence::run(int layer, Recur job, const StepIo& io, LaunchQueue& queue) const {
  job.layer = layers_[layer];
  job.chunks = io.list(chunks_);
  job.links = io.list(links_);
  job.chains = io.list(chains_);
  // A step that decodes has a chain for each row, of two chunks if the row starts a page.
  const int usual = queue.fills_graph() ? job.rows : 0;
  job.chunk_count = queue.cover(std::max(2 * usual, chunks_.size));
  job.chain_count = queue.cover(std::max(usual, chains_.size));
  job.convolved = {convolved_.data<float>(), channels_};
  job.mixed = {mixed_.data<float>(), value_size_};
  for (const Launch& launch : launches_of(job, *spec_->layers[layer].recurrent()))
    queue.add(launch);
}

}  // namespace reasoning_core::cuda
