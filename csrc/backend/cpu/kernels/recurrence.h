// The chunked recurrence, for one value head of one chunk. It serves prefill, decoding and
// verification alike. backend/recurrent_layout.h has the arithmetic and the layouts.
//
// Each sum is one chain of multiply-adds in a fixed order, over values that are the same whether
// they come from a row or from its record. So no bit depends on how the rows were cut into steps.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/convolution.h"
#include "backend/cpu/kernels/page_product.h"

namespace reasoning_core::cpu {
namespace {

static_assert(kBlockDims == kPageTokens, "A block of a state or of updates has a page's width.");

class ChunkRecurrence {
 public:
  ChunkRecurrence(const RecurrentHead& head, const RecurrentChunk& job)
      : head_(head),
        job_(job),
        chunk_(*job.chunk),
        key_dim_(head.spec->key_dim),
        padded_key_(head.layout->padded_key),
        padded_value_(head.layout->padded_value),
        decay_stride_(head.layout->decay_stride),
        has_delta_rule_(head.spec->kind != RecurrentSpec::Kind::kMamba2),
        probes_(has_delta_rule_ ? 2 : 1),
        keys_(job.keys ? job.keys : head.own_keys),
        decayed_{head.scratch, padded_key_},
        sums_{head.scratch + 2 * kPageTokens * padded_key_, padded_value_} {
    std::byte* updates = job.writes && job.updates ? job.updates : head.own_updates;
    values_ = reinterpret_cast<std::uint16_t*>(updates);
    strengths_ = reinterpret_cast<float*>(updates + head.layout->strengths_at);
    decays_ = reinterpret_cast<float*>(updates + head.layout->decays_at);
    if (updates != job.updates && chunk_.recorded > 0) copy_records();
  }

  void run() {
    int probes = 0;
    for (int offset = 0; offset < chunk_.length; ++offset) {
      if (chunk_.rows[offset] < 0) continue;
      if (offset >= chunk_.recorded) record_decay(offset);
      prepare_probes(offset, decayed_.from(probes));
      probes += probes_;
    }
    probe_state(probes);
    probes = 0;
    for (int offset = 0; offset < chunk_.length; ++offset) {
      if (chunk_.rows[offset] < 0) continue;
      finish_row(offset, sums_.from(probes));
      probes += probes_;
    }
    if (job_.next_state) fold();
  }

 private:
  // Another chain may be writing the records' later positions.
  void copy_records() const {
    const std::size_t count = chunk_.recorded;
    for (int dim = 0; dim < padded_value_; dim += kBlockDims)
      __builtin_memcpy(value_at(0, dim), job_.updates + 2 * dim * kPageTokens,
                       2 * count * kBlockDims);
    __builtin_memcpy(strengths_, job_.updates + head_.layout->strengths_at, 4 * count);
    __builtin_memcpy(decays_, job_.updates + head_.layout->decays_at, 4 * count * decay_stride_);
  }

  RC_INLINE std::uint16_t* value_at(int offset, int dim) const {
    return values_ + dim / kBlockDims * kBlockDims * kPageTokens + offset * kBlockDims +
           dim % kBlockDims;
  }
  RC_INLINE Floats key_at(int offset, int dim) const {
    return read_kv(keys_ + offset * padded_key_ + dim);
  }
  RC_INLINE Floats decay_at(int offset, int dim) const {
    return decay_stride_ == 1 ? splat(decays_[offset])
                              : load(decays_ + offset * decay_stride_ + dim);
  }

  // Records the position's strength and its G, and its key if the page has no slots for that.
  void record_decay(int offset) const {
    const std::ptrdiff_t row = chunk_.rows[offset];
    const float* inputs = head_.decays + row * head_.decay_stride;
    Floats step{};
    for (int dim = 0; dim < decay_stride_; dim += kLanes) {
      step = softplus(load(inputs + dim) + load(head_.decay_biases + dim));
      step = min(splat(head_.spec->largest_step), max(splat(head_.spec->least_step), step));
      const Floats total =
          fma(step, splat(head_.rate), offset > 0 ? decay_at(offset - 1, dim) : Floats{});
      if (decay_stride_ == 1) {
        decays_[offset] = total[0];
      } else {
        store(decays_ + offset * decay_stride_ + dim,
              lane_numbers() + dim < key_dim_ ? total : Floats{});
      }
    }
    strengths_[offset] =
        has_delta_rule_
            ? times_sigmoid(splat(1), splat(head_.strengths[row * head_.strength_stride]))[0]
            : step[0];
    for (int dim = 0; !job_.keys && dim < padded_key_; dim += kLanes)
      store(head_.own_keys + offset * padded_key_ + dim,
            to_record(load(head_.keys + row * head_.stride + dim)));
  }

  // A row probes the state with its query, and for the delta rule with its key too.
  void prepare_probes(int offset, Rows probes) const {
    const float* query = head_.queries + chunk_.rows[offset] * head_.stride;
    Floats factor{};
    for (int dim = 0; dim < padded_key_; dim += kLanes) {
      if (dim < decay_stride_) factor = exp2(decay_at(offset, dim));
      store(probes[0] + dim, load(query + dim) * factor);
      if (has_delta_rule_) store(probes[1] + dim, key_at(offset, dim) * factor);
    }
  }

  // All the chunk's rows read the state together.
  void probe_state(int probes) const {
    if (!job_.state) {
      __builtin_memset(sums_.data, 0, sizeof(float) * probes * padded_value_);
      return;
    }
    constexpr int kAhead = 2048;
    for (int dim = 0; dim < padded_value_; dim += kBlockDims) {
      const float* block = job_.state + dim * key_dim_;
      Prefetcher ahead{bits_as<std::uintptr_t>(block) + kAhead,
                       sizeof(float) * kTileVectors * kLanes};
      multiply_page<false>(decayed_, {sums_.data + dim, sums_.stride}, probes, block,
                           {key_dim_, kBlockDims}, ahead);
    }
  }

  // Finds how much of each position's update, up to the row's own, the query and the key see.
  template <bool kDecaysDiffer>
  RC_INLINE void weigh_updates(int offset, Rows weights) const {
    const float* query = head_.queries + chunk_.rows[offset] * head_.stride;
    const float* own_key = head_.keys + chunk_.rows[offset] * head_.stride;
    for (int earlier = 0; earlier <= offset; ++earlier) {
      Floats with_query{};
      Floats with_key{};
      for (int dim = 0; dim < padded_key_; dim += kLanes) {
        Floats key = key_at(earlier, dim);
        if (kDecaysDiffer) key *= exp2(decay_at(offset, dim) - decay_at(earlier, dim));
        with_query = fma(key, load(query + dim), with_query);
        with_key = fma(key, load(own_key + dim), with_key);
      }
      weights[0][earlier] = sum_lanes(with_query) * strengths_[earlier];
      weights[1][earlier] = sum_lanes(with_key) * strengths_[earlier];
    }
    for (int at = 0; !kDecaysDiffer && at <= offset; at += kLanes) {
      const Floats factors =
          exp2(lane_numbers() + at < offset ? decays_[offset] - load(decays_ + at) : Floats{});
      for (int probe = 0; probe < 2; ++probe)
        store(weights[probe] + at, load(weights[probe] + at) * factors);
    }
  }

  // `sums` has what the row's probes found in the state at the page's start.
  void finish_row(int offset, Rows sums) const {
    alignas(64) float memory[2 * kPageTokens] = {};
    const Rows weights{memory, kPageTokens};
    decay_stride_ > 1 ? weigh_updates<true>(offset, weights)
                      : weigh_updates<false>(offset, weights);
    Prefetcher none{bits_as<std::uintptr_t>(values_), 0};
    if (offset > 0)
      multiply_page<true>(weights, sums, probes_, values_, {offset, padded_value_}, none);
    const std::ptrdiff_t row = chunk_.rows[offset];
    for (int dim = 0; dim < padded_value_; dim += kLanes) {
      const Floats value = load(head_.values + row * head_.stride + dim);
      const Halves update = to_record(has_delta_rule_ ? value - load(sums[1] + dim) : value);
      if (offset >= chunk_.recorded) store(value_at(offset, dim), update);
      const Floats output = fma(widen(update), splat(weights[0][offset]), load(sums[0] + dim));
      store(sums[0] + dim, fma(value, splat(head_.skip), output));
    }
    if (job_.writes && (chunk_.own_rows >> offset & 1) != 0)
      __builtin_memcpy(head_.out + row * head_.out_stride, sums[0],
                       sizeof(float) * head_.spec->value_dim);
  }

  // The next state may be in the same place as the present one, if both are the thread's own.
  void fold() const {
    constexpr int kLast = kPageTokens - 1;
    const Rows weights{head_.scratch, kPageTokens};  // [key_dim][position]
    alignas(64) float factors[kMaxRecurrentDim];
    for (int offset = 0; offset < kPageTokens; ++offset) {
      Floats factor{};
      for (int dim = 0; dim < padded_key_; dim += kLanes) {
        if (dim < decay_stride_)
          factor = exp2(decay_at(kLast, dim) - decay_at(offset, dim)) * strengths_[offset];
        const Floats key = key_at(offset, dim) * factor;
        for (int lane = 0; lane < kLanes; ++lane) weights[dim + lane][offset] = key[lane];
      }
    }
    for (int dim = 0; dim < padded_key_; dim += kLanes)
      store(factors + dim, exp2(decay_at(kLast, dim)));
    Prefetcher none{bits_as<std::uintptr_t>(values_), 0};
    for (int dim = 0; dim < padded_value_; dim += kBlockDims) {
      float* block = job_.next_state + dim * key_dim_;
      for (int i = 0; i < key_dim_ * kBlockDims; i += kLanes)
        store(block + i, job_.state
                             ? load(job_.state + dim * key_dim_ + i) * factors[i / kBlockDims]
                             : Floats{});
      multiply_page<true>(weights, {block, kBlockDims}, key_dim_, value_at(0, dim),
                          {kPageTokens, kBlockDims}, none);
    }
  }

  const RecurrentHead head_;
  const RecurrentChunk job_;
  const RecurrencePlan::Chunk chunk_;
  int key_dim_, padded_key_, padded_value_, decay_stride_;
  bool has_delta_rule_;
  int probes_;
  const std::uint16_t* keys_;
  // These two have a row for each probe of each of the chunk's rows.
  Rows decayed_, sums_;
  std::uint16_t* values_;
  float* strengths_;
  float* decays_;
};

void recur(const RecurrentHead& head, const RecurrentChunk& job) {
  ChunkRecurrence(head, job).run();
}

}  // namespace
}  // namespace reasoning_core::cpu
