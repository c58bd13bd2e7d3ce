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

// These are the offsets of a block's arrays in shared memory, counted in floats. A row of the
// keys has an odd number of chunks, and one of the decays an odd number of words, so that lanes on
// different positions use other banks.
struct SharedLayout {
  static constexpr int kSquare = kPageTokens * kWarpLanes;
  static constexpr int kUpdates = 0;
  static constexpr int kOutputs = kSquare;
  static constexpr int kQueryWeights = 2 * kSquare;
  static constexpr int kKeyWeights = 3 * kSquare;
  static constexpr int kStrengths = 4 * kSquare;
  static constexpr int kState = kStrengths + kPageTokens;

  constexpr SharedLayout(int key_dim, int decays_in_head)
      : key_stride(4 * (ceil_div(key_dim, 8) | 1)),
        decay_stride(decays_in_head | 1),
        keys(kState + key_dim * kBlockDims),
        decays(keys + kPageTokens * key_stride),
        floats(decays + kPageTokens * decay_stride) {}

  int key_stride, decay_stride, keys, decays, floats;
};

RC_DEVICE float half_of(const Chunk& halves, int i) {
  return i % 2 == 0 ? low_half(halves.words[i / 2]) : high_half(halves.words[i / 2]);
}

// So many threads load each position of a page.
constexpr int kInRow = kThreads / kPageTokens;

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
    const float* from = state ? state + block_ * key_dim_ * kBlockDims : nullptr;
    for (int i = 4 * thread_index(); i < key_dim_ * kBlockDims; i += 4 * kThreads) {
      if (from) {
        copy_async(shared_ + SharedLayout::kState + i, from + i);
      } else {
        store(shared_ + SharedLayout::kState + i, FourFloats{});
      }
    }
    commit_copies();
  }

  // If `writes` is false, another chain writes the chunk's outputs and records.
  RC_DEVICE void run(const PlanChunk& chunk, bool writes, bool folds) const {
    auto* records = unit_of<std::byte>(job_, chunk.records, layer_.layout.updates,
                                       layer_.spec.value_heads, head_);
    load_keys(chunk);
    load_updates(chunk, records);
    load_steps(chunk, records);
    wait_for_copies<0>();
    sync_block();
    sum_decays(chunk, writes && block_ == 0 ? records : nullptr);
    sync_block();
    for (int offset = warp_index(); offset < chunk.length; offset += kWarps) {
      if (chunk.rows[offset] >= 0) probe(chunk, offset);
    }
    sync_block();
    if (warp_index() == 0) find_updates(chunk, writes ? records : nullptr);
    sync_block();
    for (int offset = warp_index(); writes && offset < chunk.length; offset += kWarps) {
      if ((chunk.own_rows >> offset & 1) != 0) write_output(chunk, offset);
    }
    if (!folds) return;
    sync_block();
    fold(unit_of<float>(job_, writes ? chunk.state_after : kNoPart, layer_.layout.states,
                        layer_.spec.value_heads, head_));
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
  RC_DEVICE int decay_count() const { return kDecaysDiffer ? key_dim_ : 1; }
  // These three return places in the records.
  RC_DEVICE Half* stored_updates(std::byte* records, int offset) const {
    return reinterpret_cast<Half*>(records) + (block_ * kPageTokens + offset) * kBlockDims;
  }
  RC_DEVICE float* stored_decays(std::byte* records, int offset) const {
    return reinterpret_cast<float*>(records + layer_.layout.decays_at) +
           offset * layer_.layout.decay_stride;
  }
  RC_DEVICE float* stored_strengths(std::byte* records) const {
    return reinterpret_cast<float*>(records + layer_.layout.strengths_at);
  }

  // The loads below are spread over all the threads, since a block's time is mostly their waits.
  RC_DEVICE void load_keys(const PlanChunk& chunk) const {
    const Half* keys = unit_of<Half>(job_, chunk.records, layer_.layout.keys, layer_.spec.key_heads,
                                     head_ / layer_.spec.group_size());
    const int offset = thread_index() / kInRow;
    if (offset >= chunk.length) return;
    if (!keys) {
      const float* from = job_.convolved[chunk.rows[offset]] + layer_.spec.key_size();
      for (int i = thread_index() % kInRow; i < key_dim_; i += kInRow)
        key(offset, i) = to_half(from[key_channel() + i]);
      return;
    }
    const Half* from = keys + offset * layer_.layout.padded_key;
    for (int i = thread_index() % kInRow * 8; i < key_dim_; i += 8 * kInRow)
      copy_async(&key(offset, i), from + i);
    commit_copies();
  }

  RC_DEVICE void load_updates(const PlanChunk& chunk, std::byte* records) const {
    const int offset = thread_index() / kInRow;
    const int first = thread_index() % kInRow * 8;
    if (offset >= chunk.recorded) return;
    const auto halves = load<Chunk>(stored_updates(records, offset) + first);
    RC_UNROLL for (int i = 0; i < 8; ++i) square(SharedLayout::kUpdates, offset, first + i) =
        half_of(halves, i);
  }

  // A position without a record gets its time steps in the place of its decays.
  RC_DEVICE void load_steps(const PlanChunk& chunk, std::byte* records) const {
    const RecurrentSpec& spec = layer_.spec;
    for (int at = thread_index(); at < chunk.length * decay_count(); at += kThreads) {
      const int offset = at / decay_count();
      const int i = at % decay_count();
      if (offset < chunk.recorded) {
        decay(offset, i) = stored_decays(records, offset)[i];
        if (i == 0) strength(offset) = stored_strengths(records)[offset];
        continue;
      }
      const int row = chunk.rows[offset];
      const int column = head_ * decay_count() + i;
      const float step = time_step(job_.decays[row][column] + layer_.decay_biases[column]);
      decay(offset, i) = step;
      if (i > 0) continue;
      strength(offset) =
          spec.has_delta_rule() ? sigmoid(job_.inputs[row][spec.channels() + head_]) : step;
    }
  }

  // A thread sums one dimension's log-decays along the page, and stores them in any `records`.
  RC_DEVICE void sum_decays(const PlanChunk& chunk, std::byte* records) const {
    const float rate = layer_.rates[head_];
    const int recorded = chunk.recorded;
    const int length = chunk.length;
    for (int i = thread_index(); i < decay_count(); i += kThreads) {
      float total = recorded > 0 ? decay(recorded - 1, i) : 0;
      for (int offset = recorded; offset < length; ++offset) {
        total = decay(offset, i) = fmaf(decay(offset, i), rate, total);
        if (records) stored_decays(records, offset)[i] = total;
        if (records && i == 0) stored_strengths(records)[offset] = strength(offset);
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
    for (int first = 0; first < key_dim_; first += 8) {
      const auto own_keys = load<Chunk>(&key(offset, first));
      const auto other_keys = load<Chunk>(&key(earlier, first));
      RC_UNROLL for (int j = 0; j < 8; ++j) {
        const int i = first + j;
        if (i >= key_dim_) continue;
        float state = square(SharedLayout::kState, i, lane_index());
        float other = half_of(other_keys, j);
        if (kDecaysDiffer) {
          state *= fast_exp2(decay(offset, i));
          other *= fast_exp2(decay(offset, i) - decay(earlier, i));
        }
        const float probes[2] = {query[i], half_of(own_keys, j)};
        RC_UNROLL for (int p = 0; p < 2; ++p) {
          from_state[p] = fmaf(state, probes[p], from_state[p]);
          from_page[p] = fmaf(other, probes[p], from_page[p]);
        }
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

  RC_DEVICE float value_at(const PlanChunk& chunk, int offset) const {
    const RecurrentSpec& spec = layer_.spec;
    if (offset >= chunk.length || dim() >= spec.value_dim) return 0;
    return job_.convolved[chunk.rows[offset]][2 * spec.key_size() + head_ * spec.value_dim + dim()];
  }

  // Each update depends on those before it, so one warp goes through the rows in order.
  RC_DEVICE void find_updates(const PlanChunk& chunk, std::byte* records) const {
    const bool corrects = layer_.spec.has_delta_rule();
    const int length = chunk.length;
    // Each value is read one turn before it is needed.
    float next = value_at(chunk, chunk.recorded);
    for (int offset = chunk.recorded; offset < length; ++offset) {
      const float value = next;
      next = value_at(chunk, offset + 1);
      float& update = square(SharedLayout::kUpdates, offset, lane_index());
      const Half rounded =
          to_half(corrects ? value - add_updates(SharedLayout::kKeyWeights, offset, offset, update)
                           : value);
      update = low_half(rounded);
      if (records) stored_updates(records, offset)[lane_index()] = rounded;
    }
  }

  RC_DEVICE void write_output(const PlanChunk& chunk, int offset) const {
    if (dim() >= layer_.spec.value_dim) return;
    const float output = add_updates(SharedLayout::kQueryWeights, offset, offset + 1,
                                     square(SharedLayout::kOutputs, offset, lane_index()));
    job_.mixed[chunk.rows[offset]][head_ * layer_.spec.value_dim + dim()] =
        fmaf(value_at(chunk, offset), layer_.skips[head_], output);
  }

  // The keys' weights are found for a square of dimensions at a time, with a lane for each
  // position.
  RC_DEVICE void fold(float* state_after) const {
    for (int first = 0; first < key_dim_; first += kWarpLanes) {
      const int end = std::min(first + kWarpLanes, key_dim_);
      for (int i = first + warp_index(); i < end; i += kWarps) {
        square(SharedLayout::kKeyWeights, i - first, lane_index()) =
            low_half(key(lane_index(), i)) * strength(lane_index()) *
            fast_exp2(decay(kPageTokens - 1, i) - decay(lane_index(), i));
      }
      sync_block();
      for (int i = first + warp_index(); i < end; i += kWarps) {
        float& state = square(SharedLayout::kState, i, lane_index());
        state = add_updates(SharedLayout::kKeyWeights, i - first, kPageTokens,
                            state * fast_exp2(decay(kPageTokens - 1, i)));
        if (state_after) state_after[(block_ * key_dim_ + i) * kBlockDims + lane_index()] = state;
      }
      sync_block();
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
__global__ void __launch_bounds__(kThreads, 4) recur_kernel(const Recur job) {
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
