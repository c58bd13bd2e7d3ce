// These are the GPU's kernels for paged attention over a tree. backend/attention_plan.h defines
// tasks, visits and spans, and backend/cuda/kernels.h defines a wave of spans.
//
// In attention_kernel, each thread block takes one task's queries for one KV head through the
// task's pages, with an online softmax. fold_kernel then merges each query's spans in order. A page
// that a query does not see leaves the query's state unchanged, so no bit of a query's result
// depends on the other queries in its block.
#include "backend/cuda/kernels/online_softmax.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kThreads = kTileQueries / kWarpQueries * kWarpLanes;
constexpr int kStages = 4;
constexpr int kFoldThreads = 128;

// A Format has the sizes for one head dimension and KV type. Shared memory holds kStages pages,
// which are in the pool's layout but swizzled, followed by the task's visits.
template <int kPaddedDim, KvFormat kFormat, bool kRotatedBias = false>
struct Format {
  // If this is set, the keys are stored without a bias that has to be added back.
  static constexpr bool kAddsBias = kRotatedBias;
  static constexpr int kDim = kPaddedDim;
  static constexpr bool kInt8 = kFormat == KvFormat::kInt8;
  static constexpr int kRowChunks = position_bytes(kDim, kFormat) / kChunkBytes;
  static constexpr int kPeaksAt = 2 * kPageTokens * kRowChunks * kChunkBytes;
  static constexpr int kStageBytes = head_bytes(kDim, kFormat);
  static constexpr int kSharedBytes = kStages * kStageBytes + kTaskVisits * sizeof(Visit);
  static constexpr int kSliceTiles = kInt8 ? 8 : 4;
  static constexpr int kSlices = kDim / 8 / kSliceTiles;
};

// Starts to copy one KV head's share of a page into `stage`. Keys and values from `positions` on
// have not been written yet, and are filled with zeros instead.
template <class F>
RC_DEVICE void load_page(const std::byte* head, int positions, std::byte* stage) {
  constexpr int kPassRows = kThreads / F::kRowChunks;
  const int row = thread_index() / F::kRowChunks;
  std::byte* to = stage + swizzled<F::kRowChunks>(row, thread_index() % F::kRowChunks);
  const std::byte* from = head + thread_index() * kChunkBytes;
  RC_UNROLL for (int first = 0; first < 2 * kPageTokens; first += kPassRows) {
    const int offset = first * F::kRowChunks * kChunkBytes;  // The values follow the keys.
    copy_async(to + offset, from + offset, row < positions - first % kPageTokens);
  }
  const int peaks = F::kPeaksAt + thread_index() * kChunkBytes;
  if (F::kInt8 && peaks < F::kStageBytes) copy_async(stage + peaks, head + peaks);
}

// A WarpAttention holds one lane's part of its warp's 16 queries, and of their softmax.
template <class F>
class WarpAttention {
 public:
  RC_DEVICE WarpAttention(const Attend& job, const Task& task, int kv_head, int first)
      : scale_(kLog2E / sqrtf(static_cast<float>(job.heads.dim)) / (F::kInt8 ? 127 : 1)) {
    softmax.start(job, task, kv_head, first, [&](int r, std::ptrdiff_t index) {
      RC_UNROLL for (int tile = 0; tile < F::kDim / 8; ++tile) {
        q_[tile / 2][tile % 2 * 2 + r] =
            load<Word>(job.q + index * F::kDim + 8 * tile + lane_column());
      }
    });
    if constexpr (F::kAddsBias) {
      multiply_bias(job.key_bias, kv_head);
      scale_ *= 127 * static_cast<float>(job.key_bias.peak);
    }
  }

  RC_DEVICE void visit(const Visit& visit, int window, const std::byte* stage,
                       const KeyBias& bias) {
    float scores[kPageTiles][4] = {};
    multiply_keys(stage, scores);
    if constexpr (F::kAddsBias) add_bias(bias, visit.first_position, stage, scores);
    const auto* int8_peaks = reinterpret_cast<const float*>(stage + F::kPeaksAt);
    const auto score = [&](int tile, int i, int position) {
      const float scaled = scores[tile][i] * scale_;
      return F::kInt8 && !F::kAddsBias ? scaled * int8_peaks[position] : scaled;
    };
    Word weights[kPageTiles / 2][4];
    softmax.weigh(visit, window, score, int8_peaks + kPageTokens, weights);
    softmax.add_values(stage, kPageTokens, 0, weights);
  }

  OnlineSoftmax<F> softmax;

 private:
  RC_DEVICE void multiply_keys(const std::byte* stage, float (&scores)[kPageTiles][4]) const {
    RC_UNROLL for (int slice = 0; slice < F::kSlices; ++slice) {
      RC_UNROLL for (int tile = 0; tile < kPageTiles; ++tile) {
        Word keys[F::kSliceTiles];
        load_slice<F, false>(stage, 8 * tile, slice, keys);
        RC_UNROLL for (int i = 0; i < F::kSliceTiles; i += 2) {
          mma(scores[tile], q_[(slice * F::kSliceTiles + i) / 2], keys[i], keys[i + 1]);
        }
      }
    }
  }

  // A query's product with a rotated bias is a sum of cosines and sines. This finds their
  // coefficients, divided by the bias's peak so that they fit float16.
  RC_DEVICE void multiply_bias(const KeyBias& bias, int kv_head) {
    constexpr int kHalfway = F::kDim / 32;
    const auto inverse = 1 / static_cast<float>(bias.peak);
    RC_UNROLL for (int i = 0; i < 4 * kHalfway; ++i) {
      const float* x = bias.values + kv_head * F::kDim + i / 2 * 8 + lane_column();
      const float* y = x + F::kDim / 2;
      const Word qx = q_[i / 4][i % 4];
      const Word qy = q_[kHalfway + i / 4][i % 4];
      bias_terms_[i / 4][i % 4] =
          pack_halves((low_half(qx) * x[0] + low_half(qy) * y[0]) * inverse,
                      (high_half(qx) * x[1] + high_half(qy) * y[1]) * inverse);
      bias_terms_[kHalfway + i / 4][i % 4] =
          pack_halves((low_half(qy) * x[0] - low_half(qx) * y[0]) * inverse,
                      (high_half(qy) * x[1] - high_half(qx) * y[1]) * inverse);
    }
  }

  // Applies the keys' scales to the scores, and adds the bias's share. The results are in units of
  // the bias's peak.
  RC_DEVICE void add_bias(const KeyBias& bias, int first_position, const std::byte* stage,
                          float (&scores)[kPageTiles][4]) const {
    const Half* table =
        bias.rotations + rotation_place(F::kDim, first_position, 0) + 8 * lane_index();
    const auto* int8_peaks = reinterpret_cast<const float*>(stage + F::kPeaksAt);
    const float unit = fast_reciprocal(127 * static_cast<float>(bias.peak));
    RC_UNROLL for (int tile = 0; tile < kPageTiles; ++tile) {
      RC_UNROLL for (int i = 0; i < 4; ++i) scores[tile][i] *=
          int8_peaks[8 * tile + lane_column() + i % 2] * unit;
      RC_UNROLL for (int slice = 0; slice < F::kDim / 32; ++slice) {
        const auto rotations = load<Chunk>(table + rotation_place(F::kDim, 8 * tile, 32 * slice));
        mma(scores[tile], bias_terms_[2 * slice], rotations.words[0], rotations.words[1]);
        mma(scores[tile], bias_terms_[2 * slice + 1], rotations.words[2], rotations.words[3]);
      }
    }
  }

  // This factor turns the dot product of a query and a key into a score in base 2.
  float scale_;
  Word q_[F::kDim / 16][4];
  Word bias_terms_[F::kAddsBias ? F::kDim / 16 : 1][4];
};

// Returns the number of thread blocks that a task needs for each KV head. That is more than one
// only if a single row has more than kTileQueries query heads for each KV head.
constexpr int tiles_in_task(const Heads& heads) { return ceil_div(heads.group(), +kTileQueries); }

template <class F>
__global__ void __launch_bounds__(kThreads, F::kAddsBias ? 2 : 3)
    attention_kernel(const Attend job) {
  const int group = job.heads.group();
  const int tiles = tiles_in_task(job.heads);
  const int kv_head = block_index() / tiles % job.heads.kv;
  const Task task = job.tasks[block_index() / tiles / job.heads.kv];
  const int visit_count = task.end_visit - task.first_visit;
  const auto stage_at = [](int stage) { return shared_memory() + stage * F::kStageBytes; };
  auto* visits = reinterpret_cast<Visit*>(stage_at(kStages));
  if (thread_index() < visit_count) {
    visits[thread_index()] = job.visits[task.first_visit + thread_index()];
  }
  const int first = block_index() % tiles * kTileQueries + warp_index() * kWarpQueries;
  const int warp_begin = task.begin + first / group;
  const int warp_last = task.begin + (first + kWarpQueries - 1) / group;
  WarpAttention<F> attention(job, task, kv_head, first);
  sync_block();

  pipeline<kStages>(
      visit_count,
      [&](int item, int stage) {
        load_page<F>(job.pages.head(visits[item].slot, kv_head), visits[item].positions,
                     stage_at(stage));
      },
      [&](int item, int stage) {
        const Visit visit = visits[item];
        if (warp_begin >= visit.end || warp_last < visit.begin) return;
        attention.visit(visit, static_cast<int>(job.window), stage_at(stage), job.key_bias);
      });
  if (warp_begin < task.end) attention.softmax.write(job, task, kv_head, first, 0);
}

template <class F>
Launch launch_format(const Attend& job) {
  return {handle_of(attention_kernel<F>), job.task_count * job.heads.kv * tiles_in_task(job.heads),
          kThreads, F::kSharedBytes, job};
}

RC_DEVICE void fold_span(FoldState& state, SpanWeight span, FourHalves halves) {
  const float peak = fmaxf(state.total.peak, span.peak);
  const float factor = fast_exp2(state.total.peak - peak);
  const float weight = fast_exp2(span.peak - peak) * span.weight;
  const float values[] = {low_half(halves.low), high_half(halves.low), low_half(halves.high),
                          high_half(halves.high)};
  RC_UNROLL for (int i = 0; i < 4; ++i) {
    state.values[i] = fmaf(state.values[i], factor, weight * values[i]);
  }
  state.total = {peak, fmaf(state.total.weight, factor, weight)};
}

// Merges the wave's spans [begin, spans) into `state`, for four dimensions from `dim` on. `place`
// is the index of this query and head in the wave's first span.
RC_DEVICE void fold_spans(const FoldSpans& job, std::ptrdiff_t place, int dim, int begin, int spans,
                          FoldState& state) {
  // This many spans are loaded together, so that a long context does not wait for memory once for
  // each span.
  constexpr int kBatch = 16;
  for (int first = begin; first < spans; first += kBatch) {
    SpanWeight weights[kBatch] = {};
    FourHalves values[kBatch] = {};
    RC_UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i >= spans) continue;
      const std::ptrdiff_t at = place + (first + i) * job.heads.queries;
      weights[i] = job.wave.weights[at];
      values[i] = load<FourHalves>(job.wave.values + at * job.padded_dim + dim);
    }
    RC_UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i < spans) fold_span(state, weights[i], values[i]);
    }
  }
}

constexpr std::int64_t fold_threads(const FoldSpans& job) {
  return std::int64_t{job.query_count} * job.heads.queries * (job.padded_dim / 4);
}

__global__ void __launch_bounds__(kFoldThreads) fold_kernel(const FoldSpans job) {
  const int index = block_index() * kFoldThreads + thread_index();
  if (index >= fold_threads(job)) return;
  const int dim = index % (job.padded_dim / 4) * 4;
  const int head = index / (job.padded_dim / 4) % job.heads.queries;
  const int query = index / (job.padded_dim / 4) / job.heads.queries;
  const auto [row, position] = job.queries[query];
  const Wave& wave = job.wave;
  const int spans_left = position / (kSpanPages * kPageTokens) + 1 - wave.first_span;
  const int skipped = first_span_of(position, job.window) - wave.first_span;
  if (spans_left <= 0 || skipped >= wave.spans || dim >= job.heads.dim) return;

  // A sink is a first span that has one score and no value.
  FoldState state{{}, {-kInfinity, 0}};
  if (job.sinks) state.total = {job.sinks[head] * kLog2E, 1};
  if (skipped < 0) state = job.states[index];
  fold_spans(job, std::ptrdiff_t{query} * wave.spans * job.heads.queries + head, dim,
             std::max(0, skipped), std::min(spans_left, wave.spans), state);
  if (spans_left > wave.spans) {
    job.states[index] = state;
    return;
  }
  const float scale = 1 / state.total.weight;
  RC_UNROLL for (int i = 0; i < 4; i += 2) {
    if (dim + i >= job.heads.dim) continue;
    store(job.out[row] + head * job.heads.dim + dim + i,
          pack_halves(state.values[i] * scale, state.values[i + 1] * scale));
  }
}

}  // namespace

Launch launch_of(const Attend& job) {
  if (job.key_bias.rotations) {
    return job.pages.padded_dim == 64 ? launch_format<Format<64, KvFormat::kInt8, true>>(job)
                                      : launch_format<Format<128, KvFormat::kInt8, true>>(job);
  }
  const bool int8 = job.pages.format == KvFormat::kInt8;
  if (job.pages.padded_dim == 64) {
    return int8 ? launch_format<Format<64, KvFormat::kInt8>>(job)
                : launch_format<Format<64, KvFormat::kF16>>(job);
  }
  return int8 ? launch_format<Format<128, KvFormat::kInt8>>(job)
              : launch_format<Format<128, KvFormat::kF16>>(job);
}

Launch launch_of(const FoldSpans& job) {
  const auto blocks = static_cast<int>(ceil_div<std::int64_t>(fold_threads(job), kFoldThreads));
  return {handle_of(fold_kernel), blocks, kFoldThreads, 0, job};
}

}  // namespace reasoning_core::cuda
