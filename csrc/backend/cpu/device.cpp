#include "backend/cpu/device.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "backend/device.h"
#include "backend/formats.h"
#include "base/fail.h"
#include "base/machine.h"

namespace reasoning_core::cpu {
namespace {

// Raise this with any change to the order or the rounding of the arithmetic.
constexpr int kKernelVersion = 1;
constexpr int kRowsInTask = 8;

void multiply_in_place(float* values, int count, float multiplier) {
  if (multiplier == 1) return;
  for (int i = 0; i < count; ++i) values[i] *= multiplier;
}

// A step reads nearly every expert, so a chunk has to give each one enough rows to repay that.
int prefill_chunk_for(const ModelSpec& spec) {
  constexpr int kRowsForExpert = 16;
  constexpr int kLargestChunk = 512;
  int chunk = BackendInfo().prefill_chunk;
  for (const LayerSpec& layer : spec.layers) {
    if (const ExpertsSpec* experts = layer.experts())
      chunk = std::max(chunk, kRowsForExpert * experts->routing.experts / experts->routing.chosen);
  }
  return std::min(chunk, kLargestChunk);
}

}  // namespace

static_assert(Device<CpuDevice>);

CpuDevice::CpuDevice(const ModelSpec& spec, const DeviceSettings& settings)
    : spec_(spec),
      ropes_(spec),
      key_biases_(ropes_),
      kv_format_(reasoning_core::kv_format(settings.kv_dtype)),
      kernels_(settings.kernels),
      pool_(settings.shared_threads ? settings.shared_threads
                                    : std::make_shared<ThreadPool>(settings.threads)),
      load_plan_(settings.weights),
      packer_(kernels_->lanes, weights_, *pool_, load_plan_),
      products_(*kernels_, *pool_),
      set_products_(*kernels_, *pool_),
      router_(*pool_),
      pages_(spec, kv_format_, settings.pool_pages + settings.host_pages),
      attention_(*kernels_, pages_, *pool_),
      recurrence_(*kernels_, pages_, *pool_),
      samplers_(pool_->threads(), Sampler(*kernels_, spec.vocab_size)),
      angles_(ropes_.distinct.size()),
      chosen_experts_(spec.layers.size()) {
  if (!settings.host_numa_node) return;
  bind_to_numa_node({host_address(settings.pool_pages), settings.host_pages * pages_.page_bytes()},
                    *settings.host_numa_node);
}

BackendInfo CpuDevice::info() const {
  return {.device = "cpu",
          .arithmetic_id = arithmetic_id(concat("cpu-", kernels_->arithmetic), spec_, load_plan_,
                                         kv_format_, kKernelVersion),
          .threads = pool_->threads(),
          .prefill_chunk = prefill_chunk_for(spec_),
          .costs = ModelCosts(spec_),
          .pool_pages = pages_.slots(),
          .page_bytes = pages_.page_bytes(),
          .weight_bytes = weights_.bytes_allocated(),
          .parts = layout().parts()};
}

void CpuDevice::check_room(const Weights& weights, Precision precision) const {
  check_room_for_update(weights, precision, packed_bytes, weights_.bytes_allocated(),
                        read_machine_limits().memory_bytes);
}

// With equal encodings, the new weights overwrite just the bytes that the old ones took, so the
// padding stays zero and no page of memory has to be faulted in again.
void CpuDevice::start_reloading(const Weights& weights, Precision precision) {
  LoadPlan plan(weights, {.weights = precision});
  if (!plan.has_same_encodings(load_plan_)) drop_weights();
  weights_.rewind();
  load_plan_ = std::move(plan);
}

CpuDevice::Matrix CpuDevice::load(std::initializer_list<const Linear*> stacked_parts) {
  Matrix matrix;
  for (const Segment& segment : load_plan_.segments_of(stacked_parts))
    matrix.push_back({packer_.stacked(segment), segment.first_output});
  return matrix;
}

CpuDevice::Matrix CpuDevice::load_gated(const Linear& gate, const Linear& up) {
  const std::vector<Segment> segments = load_plan_.segments_of(std::array{&gate, &up});
  if (segments.size() == 1) return {{packer_.gated(segments[0]), 0}};
  return {{packer_.stacked(segments[0]), 0}, {packer_.stacked(segments[1]), 0}};
}

CpuDevice::MatrixSet CpuDevice::load_set(std::span<const Linear* const> matrices) {
  MatrixSet set;
  for (const Linear* matrix : matrices) set.push_back(load({matrix}));
  return set;
}

CpuDevice::MatrixSet CpuDevice::load_gated_set(std::span<const Linear* const> gates,
                                               std::span<const Linear* const> ups) {
  MatrixSet set;
  for (std::size_t i = 0; i < gates.size(); ++i) set.push_back(load_gated(*gates[i], *ups[i]));
  return set;
}

CpuDevice::Vector CpuDevice::load_vector(const std::vector<float>& values) {
  auto* kept = reinterpret_cast<float*>(weights_.allocate(values.size() * sizeof(float)));
  std::ranges::copy(values, kept);
  return {kept, values.size()};
}

template <class Body>
void CpuDevice::for_rows(int rows, const Body& body) {
  pool_->run(ceil_div(rows, kRowsInTask), [&](int task, int /*thread*/) {
    const int end = std::min(rows, (task + 1) * kRowsInTask);
    for (int row = task * kRowsInTask; row < end; ++row) body(row);
  });
}

void CpuDevice::begin(const StepPlan& plan) {
  plan_ = &plan;
  result_.samples.resize(plan.step->samples.size());
  result_.taps.resize(plan.step->taps.size());
  reached_.clear();
  for (int sample = 0; sample < count_of(result_.samples); ++sample) {
    if (plan.step->samples[sample].parent == kNoSample) reached_.push_back(sample);
  }
  copy_pages(plan.step->copies);
  copy_parts(plan.step->part_copies);
  for (const Row& row : plan.rows) key_biases_.cover(row.position);
  for (std::size_t i = 0; i < angles_.size(); ++i) compute_angles(ropes_.distinct[i], angles_[i]);
}

// Threads share out layers and not copies, since one copy may read what an earlier one wrote.
// Keys lie across positions, so whole pages are copied.
void CpuDevice::copy_pages(std::span<const PageCopy> copies) {
  if (copies.empty()) return;
  pool_->run(spec_.layer_count(), [&](int layer, int /*thread*/) {
    for (const PageCopy& copy : copies) {
      std::memcpy(pages_.head(copy.to, layer, 0), pages_.head(copy.from, layer, 0),
                  pages_.layout()[layer].kv_bytes());
    }
  });
}

// Threads share out stretches of a slot, for the same reason.
void CpuDevice::copy_parts(std::span<const PageCopy> copies) {
  if (copies.empty()) return;
  constexpr std::size_t kStretch = 16 * kPageAlignment;
  const std::size_t bytes = pages_.page_bytes();
  pool_->run(static_cast<int>(ceil_div(bytes, kStretch)), [&](int stretch, int /*thread*/) {
    const std::size_t first = stretch * kStretch;
    for (const PageCopy& copy : copies)
      std::memcpy(pages_.page(copy.to) + first, pages_.page(copy.from) + first,
                  std::min(kStretch, bytes - first));
  });
}

void CpuDevice::compute_angles(const Rope& rope, Buffer& angles) {
  const int pairs = count_of(rope.frequencies);
  angles.reserve(count_of(plan_->rows), 2 * pairs);
  for_rows(count_of(plan_->rows), [&](int row) {
    float* out = angles.row(row);
    for (int pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(plan_->rows[row].position) * rope.frequencies[pair];
      out[pair] = std::cos(angle) * rope.magnitude;
      out[pairs + pair] = std::sin(angle) * rope.magnitude;
    }
  });
}

void CpuDevice::embed(const Matrix& table, float multiplier, Buffer& out) {
  const PackedMatrix& packed = table.front().packed;
  for_rows(count_of(plan_->rows), [&](int row) {
    unpack_row(packed, kernels_->lanes, plan_->rows[row].token, out.row(row));
    multiply_in_place(out.row(row), packed.inputs, multiplier);
  });
}

void CpuDevice::read_inputs(Buffer& out) {
  const std::vector<float>& inputs = plan_->step->inputs;
  const std::size_t width = inputs.size() / plan_->rows.size();
  for (int row = 0; row < count_of(plan_->rows); ++row) {
    std::copy_n(&inputs[row * width], width, out.row(plan_->place[row]));
  }
}

void CpuDevice::rms_norm(const Buffer& in, int first, int rows, Vector weight, float epsilon,
                         Buffer& out) {
  for_rows(rows, [&](int row) {
    kernels_->rms_norm(in.row(first + row), weight.data(), count_of(weight), epsilon, out.row(row));
  });
}

void CpuDevice::rms_norm_in_place(Buffer& values, int rows, int first, int columns, Vector weight,
                                  float epsilon) {
  for_rows(rows, [&](int row) {
    float* own = values.row(row) + first;
    kernels_->rms_norm(own, weight.data(), columns, epsilon, own);
  });
}

void CpuDevice::add_rms_norm(const Buffer& in, int rows, Vector weight, float epsilon,
                             Buffer& out) {
  normed_.reserve(rows, in.columns());
  for_rows(rows, [&](int row) {
    float* normed = normed_.row(row);
    kernels_->rms_norm(in.row(row), weight.data(), in.columns(), epsilon, normed);
    std::transform(normed, normed + in.columns(), out.row(row), out.row(row), std::plus());
  });
}

void CpuDevice::to_operand(const Buffer& in, int rows, Buffer& out) {
  for_rows(rows, [&](int row) { std::copy_n(in.row(row), in.columns(), out.row(row)); });
}

void CpuDevice::clear(Buffer& values, int rows) {
  for_rows(rows, [&](int row) { std::fill_n(values.row(row), values.stride(), 0.0F); });
}

void CpuDevice::scale(Buffer& values, int rows, float multiplier) {
  for_rows(rows,
           [&](int row) { multiply_in_place(values.row(row), values.columns(), multiplier); });
}

void CpuDevice::soft_cap(Buffer& values, int rows, float cap) {
  pool_->run(rows, [&](int row, int /*thread*/) {
    kernels_->soft_cap(cap, values.columns(), values.row(row));
  });
}

void CpuDevice::gate(Buffer& values, int rows, const Buffer& gates, Gating gating) {
  for_rows(rows, [&](int row) {
    kernels_->gate(gates.row(row), gates.columns() > 1 ? 1 : 0, gating, values.columns(),
                   values.row(row));
  });
}

void CpuDevice::matmul(const Buffer& in, int rows, const Matrix& matrix, Buffer& out) {
  products_.run(Epilogue::kStore, 1, in, rows, matrix, out);
}

void CpuDevice::matmul_add(const Buffer& in, int rows, const Matrix& matrix, float multiplier,
                           Buffer& out) {
  products_.run(Epilogue::kAdd, multiplier, in, rows, matrix, out);
}

void CpuDevice::matmul_activate(const Buffer& in, int rows, const Matrix& matrix,
                                const Activation& activation, Buffer& out) {
  for (int segment = 0; segment < count_of(matrix); ++segment) {
    products_.run(activating_epilogue(activation, segment, count_of(matrix)), 1, in, rows,
                  std::span(matrix).subspan(segment, 1), out, activation);
  }
}

void CpuDevice::rope_and_write_kv(int layer, Vector query_norm, Vector key_norm, Buffer& qkv) {
  const auto& spec = std::get<AttentionSpec>(spec_.layers[layer].mixer);
  const int size = spec.head_dim;
  const int rope = ropes_.of_layer[layer];
  const int rotated = spec.rope ? 2 * count_of(spec.rope->frequencies) : 0;
  const KeyBias key_bias = key_biases_.of_layer(layer);
  for_rows(count_of(plan_->rows), [&](int index) {
    // The key heads follow the query heads.
    for (int head = 0; head < spec.heads + layout()[layer].kv_heads; ++head) {
      float* values = qkv.row(index) + head * size;
      const Vector norm = head < spec.heads ? query_norm : key_norm;
      if (!norm.empty()) kernels_->rms_norm(values, norm.data(), size, spec_.norm_epsilon, values);
      if (rotated > 0) kernels_->rotate(values, angles_[rope].row(index), rotated);
      if (key_bias.values && head >= spec.heads)
        subtract_key_bias(key_bias, head - spec.heads, size, plan_->rows[index].position, values);
    }
    multiply_in_place(qkv.row(index), spec.query_size(), spec.query_multiplier);
    if (!spec.kv_source) write_kv(layer, index, qkv.row(index) + spec.query_size());
  });
}

// The row's values follow its keys.
void CpuDevice::write_kv(int layer, int row, float* keys) {
  static const std::vector<float> kOnes(kMaxHeadDim, 1);
  const auto& spec = std::get<AttentionSpec>(spec_.layers[layer].mixer);
  const PageLayout::Share& share = layout()[layer];
  for (int head = 0; head < spec.kv_heads; ++head) {
    float* key = keys + head * spec.head_dim;
    float* value = key + spec.kv_size();
    if (spec.value_norm)
      kernels_->rms_norm(value, kOnes.data(), spec.head_dim, spec_.norm_epsilon, value);
    for (Slot slot : plan_->writes_to(share).of(row)) {
      if (share.recent_slot != PageLayout::kInKv)
        slot = plan_->step->part_slots[slot + share.recent_slot];
      kernels_->write_kv(pages_.shape(layer), key, value, plan_->rows[row].position % kPageTokens,
                         pages_.head(slot, layer, head));
    }
  }
}

void CpuDevice::attend(int layer, int rows, Vector sinks, const Buffer& qkv, Buffer& out) {
  attention_.run(layer, plan_->attention(layout()[layer].view, rows), qkv, out,
                 {key_biases_.of_layer(layer), sinks, plan_->step->part_slots});
}

void CpuDevice::recur(int layer, const Buffer& inputs, const Buffer& decays, const Buffer& gates,
                      Buffer& out) {
  recurrence_.run(layer, std::get<RecurrentSpec>(spec_.layers[layer].mixer), *plan_,
                  {&inputs, &decays, &gates, &out}, spec_.norm_epsilon);
}

void CpuDevice::matmul_heads(const Buffer& in, int rows, const MatrixSet& set, Buffer& out) {
  set_products_.run_heads(in, rows, set, out);
}

// Writes the rotary end of a query or a key, rotated. Interleaved pairs are moved apart in both,
// which changes no score.
void CpuDevice::rotate_latent_end(int layer, int row, const float* from, float* to) const {
  const auto& spec = std::get<LatentAttentionSpec>(spec_.layers[layer].mixer);
  const int size = spec.rotary_dim();
  for (int i = 0; i < size; ++i)
    to[spec.interleaved_rope ? i / 2 + i % 2 * (size / 2) : i] = from[i];
  kernels_->rotate(to, angles_[ropes_.of_layer[layer]].row(row), size);
}

void CpuDevice::rope_and_write_latent(int layer, Buffer& latents) {
  const HeadShape& shape = pages_.shape(layer);
  for_rows(count_of(plan_->rows), [&](int row) {
    float* end = latents.row(row) + shape.value_dim;
    std::array<float, kMaxHeadDim> unrotated{};
    std::copy_n(end, shape.rotary_dim, unrotated.begin());
    rotate_latent_end(layer, row, unrotated.data(), end);
    for (const Slot slot : plan_->kv_writes.of(row)) {
      kernels_->write_latent(shape, latents.row(row), plan_->rows[row].position % kPageTokens,
                             pages_.head(slot, layer, 0));
    }
  });
}

void CpuDevice::finish_latent_queries(int layer, int rows, const Buffer& queries,
                                      Buffer& absorbed) {
  const auto& spec = std::get<LatentAttentionSpec>(spec_.layers[layer].mixer);
  const AttentionSpec& heads = spec.absorbed;
  const int query_dim = spec.plain_dim + spec.rotary_dim();
  for_rows(rows, [&](int row) {
    for (int head = 0; head < heads.heads; ++head) {
      rotate_latent_end(layer, row, queries.row(row) + head * query_dim + spec.plain_dim,
                        absorbed.row(row) + head * heads.head_dim + heads.latent_dim);
    }
    multiply_in_place(absorbed.row(row), heads.query_size(), heads.query_multiplier);
  });
}

void CpuDevice::route(int layer, const Buffer& logits, int rows, const RoutingSpec& spec,
                      Vector bias, Vector scales) {
  router_.route(logits, rows, spec, bias, scales);
  if (plan_->reports_experts) chosen_experts_[layer] = routes().experts;
}

void CpuDevice::experts_activate(const Buffer& in, const MatrixSet& set,
                                 const Activation& activation, Buffer& out) {
  set_products_.run_activated_experts(in, routes(), set, activation, out);
}

void CpuDevice::experts_matmul(const Buffer& in, const MatrixSet& set, Buffer& out) {
  set_products_.run_experts(in, routes(), set, out);
}

void CpuDevice::combine(const Buffer& outputs, float multiplier, Buffer& out) {
  const Routes& all = routes();
  for_rows(all.rows, [&](int row) {
    kernels_->combine({.outputs = outputs.row(0),
                       .stride = outputs.stride(),
                       .places = &all.places[row * all.chosen],
                       .weights = &all.weights[row * all.chosen],
                       .count = all.chosen,
                       .size = outputs.columns()},
                      multiplier, out.row(row));
  });
}

void CpuDevice::tap(int layer, const Buffer& residual) {
  const std::vector<Tap>& taps = plan_->step->taps;
  for (std::size_t i = 0; i < taps.size(); ++i) {
    if (taps[i].layer != layer) continue;
    const float* row = residual.row(plan_->place[taps[i].row]);
    result_.taps[i].assign(row, row + spec_.hidden_size);
  }
}

void CpuDevice::sample(Buffer& logits, int first, int rows) {
  for (int row = 0; row < rows; ++row) {
    std::fill(logits.row(row) + spec_.vocab_size,
              logits.row(row) + round_up(spec_.vocab_size, kRowPadding),
              -std::numeric_limits<float>::infinity());
  }
  const std::vector<Sample>& samples = plan_->step->samples;
  const auto row_of = [&](int sample) { return plan_->place[samples[sample].row] - first; };
  while (true) {
    const auto due = std::ranges::partition(reached_, [&](int one) { return row_of(one) >= rows; });
    if (due.empty()) return;
    due_samples_.assign(due.begin(), due.end());
    reached_.erase(due.begin(), due.end());
    pool_->run(count_of(due_samples_), [&](int task, int thread) {
      const int sample = due_samples_[task];
      samplers_[thread].run(logits.row(row_of(sample)), samples[sample], result_.samples[sample]);
    });
    for (const int sample : due_samples_) {
      const int next = result_.samples[sample].next = accepted_draft(sample);
      if (next != kNoSample) reached_.push_back(next);
    }
  }
}

int CpuDevice::accepted_draft(int sample) const {
  const Step& step = *plan_->step;
  int draft = plan_->drafts[sample].first_child;
  while (draft != kNoSample &&
         step.rows[step.samples[draft].row].token != result_.samples[sample].token) {
    draft = plan_->drafts[draft].next_sibling;
  }
  return draft;
}

}  // namespace reasoning_core::cpu
