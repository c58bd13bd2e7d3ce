// The kernels of a recurrent layer, which serve prefill, decoding and verification alike.
// backend/recurrent_layout.h has the arithmetic, and backend/recurrence_plan.h the chunks and
// chains.
//
// Each sum is one chain of multiply-adds in a fixed order, over values that are the same whether
// they come from a row or from its record. So no bit depends on how the rows were cut into steps.
#include "backend/cuda/kernels/activation.h"

namespace reasoning_core::cuda {
namespace {

using PlanChunk = RecurrencePlan::Chunk;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
static_assert(kBlockDims == kWarpLanes && kPageTokens == kWarpLanes,
              "A lane stands for one dimension of a block, or for one position of a page.");

// Returns the unit of a strip, in the part whose slots start at this entry, or else null. The strip
// has one unit for each of `heads`, or first one for each query and then one for each key.
template <class Element>
RC_DEVICE Element* unit_of(const Recur& job, int part, const Strip& strip, int heads, int index) {
  if (part == kNoPart || strip.unit_bytes == 0) return nullptr;
  const int in_lane = heads / job.layer->lanes;
  const PlaceInPart place = strip.place_of(index / heads * in_lane + index % in_lane);
  std::byte* lane =
      job.pool.page(part + place.slot) + index % heads / in_lane * job.pool.lane_bytes;
  return reinterpret_cast<Element*>(lane + place.offset);
}

// The convolution of one head of the queries, the keys or the values, over one chunk.
class Convolution {
 public:
  RC_DEVICE Convolution(const Recur& job, const PlanChunk& chunk, int head)
      : job_(job),
        chunk_(chunk),
        previous_(chunk.previous < 0 ? nullptr : &job.chunks[chunk.previous]) {
    const RecurrentSpec& spec = job.layer->spec;
    const RecurrentLayout& layout = job.layer->layout;
    const bool is_value = head >= 2 * spec.key_heads;
    const int index = is_value ? head - 2 * spec.key_heads : head;
    const int heads = is_value ? spec.value_heads : spec.key_heads;
    is_key_ = !is_value && head >= spec.key_heads;
    dim_ = is_value ? spec.value_dim : spec.key_dim;
    padded_ = is_value ? layout.padded_value : layout.padded_key;
    channel_ = (is_value ? 2 * spec.key_size() : 0) + index * dim_;
    taps_ = spec.taps;
    if (spec.has_delta_rule() && !is_value)
      length_ = is_key_ ? 1 : 1 / sqrtf(static_cast<float>(dim_));
    const Strip& inputs = is_value ? layout.value_inputs : layout.key_inputs;
    const Strip& tails = is_value ? layout.value_tails : layout.key_tails;
    records_ = unit_of<Half>(job, chunk.records, inputs, heads, index);
    earlier_ = previous_ ? unit_of<Half>(job, previous_->records, inputs, heads, index)
                         : unit_of<Half>(job, chunk.state_before, tails, heads, index);
    tail_after_ = unit_of<Half>(job, chunk.state_after, tails, heads, index);
    keys_ = unit_of<Half>(job, is_key_ ? chunk.records : kNoPart, layout.keys, heads,
                          head - spec.key_heads);
  }

  // A head's length needs all its dimensions, so they are computed twice.
  RC_DEVICE void run_row(int offset) const {
    const bool is_own = (chunk_.own_rows >> offset & 1) != 0;
    float scale = 1;
    if (length_ > 0) {
      float squares = 0;
      for (int dim = lane_index(); dim < dim_; dim += kWarpLanes) {
        const float value = convolved(offset, dim);
        squares = fmaf(value, value, squares);
      }
      scale = length_ / sqrtf(reduce_lanes(squares, Sum{}) + kUnitLengthEpsilon);
    }
    const bool records = records_ && offset >= chunk_.recorded;
    for (int dim = lane_index(); dim < dim_; dim += kWarpLanes) {
      const float value = convolved(offset, dim) * scale;
      if (records) records_[offset * padded_ + dim] = input(offset, dim);
      if (records && is_key_) keys_[offset * padded_ + dim] = to_half(value);
      if (is_own) job_.convolved[chunk_.rows[offset]][channel_ + dim] = value;
    }
  }

  RC_DEVICE void write_tail() const {
    for (int i = 0; tail_after_ && i < taps_ - 1; ++i) {
      for (int dim = lane_index(); dim < dim_; dim += kWarpLanes)
        tail_after_[i * padded_ + dim] = input(kPageTokens - taps_ + 1 + i, dim);
    }
  }

 private:
  // The offset is negative for the page before.
  RC_DEVICE Half input(int offset, int dim) const {
    if (offset < 0 && !previous_)
      return earlier_ ? earlier_[(offset + taps_ - 1) * padded_ + dim] : Half{};
    const int own = offset < 0 ? offset + kPageTokens : offset;
    const int row = (offset < 0 ? previous_ : &chunk_)->rows[own];
    if (row >= 0) return to_half(job_.inputs[row][channel_ + dim]);
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a position without a row has a record.
    return (offset < 0 ? earlier_ : records_)[own * padded_ + dim];
  }

  RC_DEVICE float convolved(int offset, int dim) const {
    const RecurrentLayer& layer = *job_.layer;
    float sum = layer.tap_biases[channel_ + dim];
    for (int tap = 0; tap < taps_; ++tap) {
      sum = fmaf(layer.taps[tap * layer.spec.channels() + channel_ + dim],
                 low_half(input(offset - taps_ + 1 + tap, dim)), sum);
    }
    return sum * sigmoid(sum);
  }

  const Recur& job_;
  const PlanChunk& chunk_;
  const PlanChunk* previous_;
  bool is_key_;
  int dim_, padded_, channel_, taps_;
  // If this is not 0, each result is scaled to this length.
  float length_ = 0;
  // `earlier_` is the previous chunk's records if the step has that chunk, and otherwise the tail.
  Half *records_, *earlier_, *tail_after_, *keys_;
};

// A block serves one head of one chunk, and its warps share out the rows.
__global__ void __launch_bounds__(kThreads, 4) convolve_kernel(const Recur job) {
  follow_earlier_kernels();
  const int heads = 2 * job.layer->spec.key_heads + job.layer->spec.value_heads;
  if (block_index() / heads >= job.chunks.size()) return;
  const PlanChunk& chunk = job.chunks[block_index() / heads];
  const Convolution convolution(job, chunk, block_index() % heads);
  for (int offset = warp_index(); offset < chunk.length; offset += kWarps) {
    if (chunk.rows[offset] >= 0) convolution.run_row(offset);
  }
  if (warp_index() == kWarps - 1) convolution.write_tail();
}

// These are the offsets of a block's arrays in shared memory, counted in floats. The rows of the
// keys and of the decays have odd numbers of words, so that lanes on different positions use other
// banks.
struct SharedLayout {
  static constexpr int kSquare = kPageTokens * kWarpLanes;
  static constexpr int kUpdates = 0;
  static constexpr int kOutputs = kSquare;
  static constexpr int kQueryWeights = 2 * kSquare;
  static constexpr int kKeyWeights = 3 * kSquare;
  static constexpr int kStrengths = 4 * kSquare;
  static constexpr int kState = kStrengths + kPageTokens;

  constexpr SharedLayout(int key_dim, int decays_in_head)
      : key_stride((key_dim + 1) / 2 | 1),
        decay_stride(decays_in_head | 1),
        keys(kState + key_dim * kBlockDims),
        decays(keys + kPageTokens * key_stride),
        floats(decays + kPageTokens * decay_stride) {}

  int key_stride, decay_stride, keys, decays, floats;
};

// The recurrence of kBlockDims dimensions of one value head, which need no others.
template <bool kDecaysDiffer>
class BlockRecurrence {
 public:
  RC_DEVICE BlockRecurrence(const Recur& job, int head, int block)
      : job_(job),
        layer_(*job.layer),
        head_(head),
        block_(block),
        key_dim_(layer_.spec.key_dim),
        at_(key_dim_, kDecaysDiffer ? key_dim_ : 1),
        shared_(reinterpret_cast<float*>(shared_memory())) {}

  RC_DEVICE void load_state(const PlanChunk& first) const {
    const float* state = unit_of<float>(job_, first.state_before, layer_.layout.states,
                                        layer_.spec.value_heads, head_);
    for (int i = thread_index(); i < key_dim_ * kBlockDims; i += kThreads)
      shared_[SharedLayout::kState + i] = state ? state[block_ * key_dim_ * kBlockDims + i] : 0;
  }

  // If `writes` is false, another chain writes the chunk's outputs and records.
  RC_DEVICE void run(const PlanChunk& chunk, bool writes, bool folds) const {
    auto* records = unit_of<std::byte>(job_, chunk.records, layer_.layout.updates,
                                       layer_.spec.value_heads, head_);
    load_keys_and_updates(chunk, records);
    find_decays(chunk, records, writes && block_ == 0);
    sync_block();
    for (int offset = warp_index(); offset < chunk.length; offset += kWarps) {
      if (chunk.rows[offset] >= 0) probe(chunk, offset);
    }
    sync_block();
    for (int offset = 0; warp_index() == 0 && offset < chunk.length; ++offset) {
      if (chunk.rows[offset] >= 0) finish_row(chunk, offset, writes ? records : nullptr, writes);
    }
    if (!folds) return;
    sync_block();
    fold(unit_of<float>(job_, writes ? chunk.state_after : kNoPart, layer_.layout.states,
                        layer_.spec.value_heads, head_));
    sync_block();
  }

 private:
  RC_DEVICE int dim() const { return block_ * kBlockDims + lane_index(); }
  RC_DEVICE int key_channel() const { return head_ / layer_.spec.group_size() * key_dim_; }
  RC_DEVICE float& square(int array, int row, int column) const {
    return shared_[array + row * kWarpLanes + column];
  }
  RC_DEVICE float& strength(int offset) const { return shared_[SharedLayout::kStrengths + offset]; }
  RC_DEVICE Half& key(int offset, int i) const {
    return reinterpret_cast<Half*>(shared_ + at_.keys + offset * at_.key_stride)[i];
  }
  RC_DEVICE float& decay(int offset, int i) const {
    return shared_[at_.decays + offset * at_.decay_stride + (kDecaysDiffer ? i : 0)];
  }
  RC_DEVICE Half* stored_update(std::byte* records, int offset) const {
    return reinterpret_cast<Half*>(records) + (block_ * kPageTokens + offset) * kBlockDims +
           lane_index();
  }

  RC_DEVICE void load_keys_and_updates(const PlanChunk& chunk, std::byte* records) const {
    const Half* keys = unit_of<Half>(job_, chunk.records, layer_.layout.keys, layer_.spec.key_heads,
                                     head_ / layer_.spec.group_size());
    for (int offset = warp_index(); offset < chunk.length; offset += kWarps) {
      for (int i = lane_index(); i < key_dim_; i += kWarpLanes) {
        key(offset, i) = keys ? keys[offset * layer_.layout.padded_key + i]
                              : to_half(job_.convolved[chunk.rows[offset]]
                                                      [layer_.spec.key_size() + key_channel() + i]);
      }
      if (offset < chunk.recorded)
        square(SharedLayout::kUpdates, offset, lane_index()) =
            low_half(*stored_update(records, offset));
    }
  }

  // A thread sums one dimension's log-decays along the page. The first also finds the strengths.
  RC_DEVICE void find_decays(const PlanChunk& chunk, std::byte* records, bool writes) const {
    const RecurrentSpec& spec = layer_.spec;
    const int count = kDecaysDiffer ? key_dim_ : 1;
    for (int i = thread_index(); i < count; i += kThreads) {
      float total = 0;
      for (int offset = 0; offset < chunk.length; ++offset) {
        const int decay_place =
            layer_.layout.decays_at + 4 * (offset * layer_.layout.decay_stride + i);
        const int strength_place = layer_.layout.strengths_at + 4 * offset;
        if (offset < chunk.recorded) {
          total = decay(offset, i) = load<float>(records + decay_place);
          if (i == 0) strength(offset) = load<float>(records + strength_place);
          continue;
        }
        const int row = chunk.rows[offset];
        const float step =
            time_step(job_.decays[row][head_ * count + i] + layer_.decay_biases[head_ * count + i]);
        total = decay(offset, i) = fmaf(step, layer_.rates[head_], total);
        if (writes && records) store(records + decay_place, total);
        if (i > 0) continue;
        strength(offset) =
            spec.has_delta_rule() ? sigmoid(job_.inputs[row][spec.channels() + head_]) : step;
        if (writes && records) store(records + strength_place, strength(offset));
      }
    }
  }

  RC_DEVICE float time_step(float x) const {
    const float softplus = (x > 0 ? x : 0) + log1pf(expf(-fabsf(x)));
    if (softplus < layer_.spec.least_step) return layer_.spec.least_step;
    return softplus > layer_.spec.largest_step ? layer_.spec.largest_step : softplus;
  }

  // Multiplies the row's query and key by the state, and by each key of the page up to its own.
  RC_DEVICE void probe(const PlanChunk& chunk, int offset) const {
    const float* query = job_.convolved[chunk.rows[offset]] + key_channel();
    const int earlier = std::min(lane_index(), offset);
    float from_state[2] = {};
    float from_page[2] = {};
    for (int i = 0; i < key_dim_; ++i) {
      float state = square(SharedLayout::kState, i, lane_index());
      float other = low_half(key(earlier, i));
      if (kDecaysDiffer) {
        state *= fast_exp2(decay(offset, i));
        other *= fast_exp2(decay(offset, i) - decay(earlier, i));
      }
      const float probes[2] = {query[i], low_half(key(offset, i))};
      RC_UNROLL for (int p = 0; p < 2; ++p) {
        from_state[p] = fmaf(state, probes[p], from_state[p]);
        from_page[p] = fmaf(other, probes[p], from_page[p]);
      }
    }
    const float of_state = kDecaysDiffer ? 1 : fast_exp2(decay(offset, 0));
    const float of_page =
        strength(earlier) * (kDecaysDiffer ? 1 : fast_exp2(decay(offset, 0) - decay(earlier, 0)));
    square(SharedLayout::kOutputs, offset, lane_index()) = from_state[0] * of_state;
    square(SharedLayout::kQueryWeights, offset, lane_index()) = from_page[0] * of_page;
    square(SharedLayout::kKeyWeights, offset, lane_index()) = from_page[1] * of_page;
    // What the key found waits in the place of the update that it will correct.
    if (offset >= chunk.recorded)
      square(SharedLayout::kUpdates, offset, lane_index()) = from_state[1] * of_state;
  }

  RC_DEVICE float add_updates(int weights, int offset, int count, float sum) const {
    for (int i = 0; i < count; ++i)
      sum = fmaf(square(weights, offset, i), square(SharedLayout::kUpdates, i, lane_index()), sum);
    return sum;
  }

  // Each update depends on those before it, so one warp goes through the rows in order.
  RC_DEVICE void finish_row(const PlanChunk& chunk, int offset, std::byte* records,
                            bool writes) const {
    const RecurrentSpec& spec = layer_.spec;
    const int row = chunk.rows[offset];
    const int column = head_ * spec.value_dim + dim();
    const float value =
        dim() < spec.value_dim ? job_.convolved[row][2 * spec.key_size() + column] : 0;
    if (offset >= chunk.recorded) {
      float& update = square(SharedLayout::kUpdates, offset, lane_index());
      const Half rounded =
          to_half(spec.has_delta_rule()
                      ? value - add_updates(SharedLayout::kKeyWeights, offset, offset, update)
                      : value);
      update = low_half(rounded);
      if (records) *stored_update(records, offset) = rounded;
    }
    if (!writes || (chunk.own_rows >> offset & 1) == 0 || dim() >= spec.value_dim) return;
    const float output = add_updates(SharedLayout::kQueryWeights, offset, offset + 1,
                                     square(SharedLayout::kOutputs, offset, lane_index()));
    job_.mixed[row][column] = fmaf(value, layer_.skips[head_], output);
  }

  RC_DEVICE void fold(float* state_after) const {
    for (int i = warp_index(); i < key_dim_; i += kWarps) {
      const float last = decay(kPageTokens - 1, i);
      float sum = square(SharedLayout::kState, i, lane_index()) * fast_exp2(last);
      for (int offset = 0; offset < kPageTokens; ++offset) {
        const float weight =
            low_half(key(offset, i)) * strength(offset) * fast_exp2(last - decay(offset, i));
        sum = fmaf(weight, square(SharedLayout::kUpdates, offset, lane_index()), sum);
      }
      square(SharedLayout::kState, i, lane_index()) = sum;
      if (state_after) state_after[(block_ * key_dim_ + i) * kBlockDims + lane_index()] = sum;
    }
  }

  const Recur& job_;
  const RecurrentLayer& layer_;
  int head_, block_, key_dim_;
  SharedLayout at_;
  float* shared_;
};

// The chains of one head are neighbours, so that siblings find their common state in the cache.
template <bool kDecaysDiffer>
__global__ void __launch_bounds__(kThreads, 8) recur_kernel(const Recur job) {
  follow_earlier_kernels();
  const int blocks = job.layer->layout.padded_value / kBlockDims;
  if (block_index() % job.chain_count >= job.chains.size()) return;
  const RecurrencePlan::Chain chain = job.chains[block_index() % job.chain_count];
  const int part = block_index() / job.chain_count;
  const BlockRecurrence<kDecaysDiffer> recurrence(job, part / blocks, part % blocks);
  recurrence.load_state(job.chunks[job.links[chain.first]]);
  for (int link = chain.first; link < chain.end; ++link)
    recurrence.run(job.chunks[job.links[link]], link >= chain.first_written, link + 1 < chain.end);
}

// A warp serves one group of one row. Mamba2 gates before its norm, and the delta rule after it.
__global__ void __launch_bounds__(kThreads) gate_and_norm_kernel(const Recur job) {
  follow_earlier_kernels();
  const RecurrentSpec& spec = job.layer->spec;
  const int size = spec.norm_size();
  const int groups = spec.value_size() / size;
  const int row = (block_index() * kWarps + warp_index()) / groups;
  const int first = (block_index() * kWarps + warp_index()) % groups * size;
  if (row >= job.rows) return;
  const Gating gating = spec.kind == RecurrentSpec::Kind::kKda ? Gating::kSigmoid : Gating::kSilu;
  const auto gated = [&](int i) {
    return job.mixed[row][i] * gate_factor(gating, job.gates[row][i]);
  };
  float squares = 0;
  for (int i = first + lane_index(); i < first + size; i += kWarpLanes) {
    const float value = spec.has_delta_rule() ? job.mixed[row][i] : gated(i);
    squares = fmaf(value, value, squares);
  }
  const float scale =
      1 / sqrtf(reduce_lanes(squares, Sum{}) / static_cast<float>(size) + job.epsilon);
  for (int i = first + lane_index(); i < first + size; i += kWarpLanes)
    job.out[row][i] = to_operand(job.out.type, gated(i) * scale * job.layer->norm[i]);
}

}  // namespace

std::array<Launch, 3> launches_of(const Recur& job, const RecurrentSpec& spec) {
  const int blocks = spec.value_heads * ceil_div(spec.value_dim, kBlockDims);
  const SharedLayout shared(spec.key_dim, spec.decays_in_head());
  return {Launch(handle_of(convolve_kernel),
                 job.chunk_count * (2 * spec.key_heads + spec.value_heads), kThreads, 0, job),
          Launch(handle_of(spec.decays_in_head() > 1 ? recur_kernel<true> : recur_kernel<false>),
                 job.chain_count * blocks, kThreads, shared.floats * int{sizeof(float)}, job),
          Launch(handle_of(gate_and_norm_kernel),
                 ceil_div(job.rows * (spec.value_size() / spec.norm_size()), kWarps), kThreads, 0,
                 job)};
}

}  // namespace reasoning_core::cuda
