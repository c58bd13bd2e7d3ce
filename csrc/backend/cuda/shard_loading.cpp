// How a Shard packs its weights, and lets go of them.
#include <algorithm>
#include <array>

#include "backend/cuda/rotations.h"
#include "backend/cuda/shard.h"
#include "backend/formats.h"

namespace reasoning_core::cuda {

Shard::Shard(const ModelSpec& whole, Share share, DeviceSettings& settings)
    : spec_(with_share_of_heads(whole, share.count)),
      share_(share),
      settings_(&settings),
      ropes_(spec_),
      pages_(whole, kv_format(settings.kv_dtype), share),
      io_(stream_),
      queue_(stream_, settings.gpus[share.index]),
      products_(spec_, settings.gpus[share.index], settings.operands, queue_),
      router_(spec_, share, queue_),
      attention_(spec_, pages_.format(), settings.gpus[share.index], settings.wave_bytes),
      recurrence_(spec_),
      sampler_(spec_.vocab_size) {
  start_loading();
}

void Shard::start_loading() {
  packer_.emplace(settings_->weights, settings_->operands, settings_->threads, stream_, weights_);
  key_biases_.assign(spec_.layers.size(), {});
  rotations_.clear();
  frequencies_.clear();
  for (const Rope& rope : ropes_.distinct) frequencies_.push_back(load_vector(rope.frequencies));
}

void Shard::drop_weights() {
  packer_.reset();
  weights_ = {};
}

void Shard::sleep() {
  pages_.release();
  weights_.move_to_host(stream_);
}

void Shard::wake() {
  weights_.move_to_gpu(stream_);
  pages_.allocate(pages_.slots());
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): the packer lasts until finish_loading().
Shard::Matrix Shard::pack_segments(std::span<const Segment> segments, Share outputs) {
  std::vector<Products::PackedSegment> matrix;
  int first_output = 0;
  for (const Segment& segment : segments) {
    const auto has_outputs = [&](const Linear* part) {
      return outputs.size_of(part->weight.rows) > 0;
    };
    if (std::ranges::none_of(segment.parts, has_outputs)) continue;
    matrix.push_back({packer_->stacked(segment, outputs), first_output});
    first_output += matrix.back().packed.outputs;
    products_.allow_for(segment.encoding);
  }
  return weights_.keep(std::move(matrix));
}

Shard::Matrix Shard::load(std::span<const Linear* const> stacked_parts, Share outputs) {
  return pack_segments(settings_->weights.segments_of(stacked_parts), outputs);
}

Shard::Matrix Shard::load_gated(const Linear& gate, const Linear& up, Share outputs) {
  const std::vector<Segment> segments = settings_->weights.segments_of(std::array{&gate, &up});
  if (segments.size() > 1) return pack_segments(segments, outputs);
  products_.allow_for(segments[0].encoding);
  return weights_.keep(
      std::vector{Products::PackedSegment{packer_->gated(segments[0], outputs), 0}});
}

// A segment of two parts is a gate and its up projection.
Products::Table Shard::pack_table(std::span<const Segment> segments) {
  packer_->expect(segments);
  Products::Table table;
  for (const Segment& segment : segments) {
    const PackedMatrix& matrix = table.on_host.emplace_back(
        segment.parts.size() == 2 ? packer_->gated(segment) : packer_->stacked(segment));
    if (std::ranges::count(table.kinds, matrix.format, &PackedMatrix::format) == 0)
      table.kinds.push_back(matrix);
    table.any_order = table.any_order || matrix.order;
  }
  table.matrices = packer_->upload(table.on_host);
  return table;
}

Shard::MatrixSet Shard::load_set(std::span<const Linear* const> matrices) {
  std::vector<Segment> segments;
  for (const Linear* matrix : matrices)
    segments.push_back(settings_->weights.segments_of(std::array{matrix}).front());
  return weights_.keep(std::vector{pack_table(segments)});
}

Shard::MatrixSet Shard::load_gated_set(std::span<const Linear* const> gates,
                                       std::span<const Linear* const> ups, bool apart) {
  if (apart) return weights_.keep(std::vector{load_set(gates).front(), load_set(ups).front()});
  std::vector<Segment> pairs;
  pairs.reserve(gates.size());
  for (std::size_t i = 0; i < gates.size(); ++i)
    pairs.push_back(settings_->weights.segments_of(std::array{gates[i], ups[i]}).front());
  return weights_.keep(std::vector{pack_table(pairs)});
}

void Shard::load_key_bias(int layer, std::span<const float> bias, float peak) {
  const auto& spec = std::get<AttentionSpec>(spec_.layers[layer].mixer);
  const int padded = padded_dim(spec);
  const int rotated = rotated_pairs_of(spec);
  KeyBias& own = key_biases_[layer];
  std::vector<float> paired(spec.kv_heads * padded);
  for (int i = 0; i < count_of(paired); ++i) {
    const int dim = paired_dim(padded, spec.head_dim, rotated, i % padded);
    if (dim >= 0) paired[i] = bias[i / padded * spec.head_dim + dim];
  }
  own.peak = std::max(peak, 1.0F);
  own.values = packer_->upload(paired);
  if (!spec.rope) return;
  const Half*& table = rotations_[{ropes_.of_layer[layer], padded}];
  if (!table)
    table =
        packer_->upload(rotation_table(*spec.rope, padded, pages_for(spec_.context_length) + 1));
  own.rotations = table;
}

void Shard::load_recurrent(int layer, const RecurrentVectors& vectors) {
  recurrence_.load(layer, layout().recurrent(layer), pages_.own_lanes(), vectors, *packer_);
}

Shard::Vector Shard::load_vector(std::vector<float> values) {
  return packer_->vector(std::move(values));
}
// NOLINTEND(bugprone-unchecked-optional-access)

void Shard::finish_loading(int rows) {
  reserve_rows(rows);
  if (has_results()) sampler_.reserve(rows, stream_);
  stream_.wait();
  packer_.reset();
}

}  // namespace reasoning_core::cuda
