// Paged attention over a tree, and the kernel that folds the results of spans.
// backend/cuda/attention_schedule.h says what the tasks are.
//
// Each block takes a task's queries for one KV head through the task's pages, with an online
// softmax. A page that a query does not see leaves the query's state unchanged, so no bit of a
// query's result depends on the other queries in its block.
#include "backend/cuda/kernels/narrow_attention.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kFoldThreads = 128;

template <int kDim, KvFormat kFormat, int kBlockQueries, bool kRotatedBias>
struct Format : NarrowPage<kDim, kFormat> {
  static constexpr int kQueries = kBlockQueries;
  static constexpr int kThreads = kQueries / kWarpQueries * kWarpLanes;
  // Blocks of few queries wait for memory, so several share a multiprocessor.
  static constexpr int kBlocksAtOnce = kQueries == kFewQueries ? kFewQueryBlocks : 1;
  static constexpr int kStages = 5;
  static constexpr int kStagesInPage = 1;
  // If this is set, the keys are stored without a bias that has to be added back.
  static constexpr bool kAddsBias = kRotatedBias;
  static constexpr bool kFolds = !kAddsBias;
};

// A WarpAttention holds one lane's part of its warp's 16 queries, and of their softmax.
template <class F>
class WarpAttention {
 public:
  RC_DEVICE WarpAttention(const Attend& job, const BlockTask& work, int first)
      : softmax(job, work, first), scale_(F::kInt8 ? job.scale / 127 : job.scale) {
    load_queries(job, softmax, q_);
    if constexpr (F::kAddsBias) {
      multiply_bias(job.key_bias, work.kv_head);
      scale_ *= 127 * static_cast<float>(job.key_bias.peak);
    }
  }

  RC_DEVICE void visit(const Attend& job, const ScheduledVisit& visit, const std::byte* stage) {
    float scores[kPageTiles][4] = {};
    multiply_keys(stage, scores);
    if constexpr (F::kAddsBias) add_bias(job.key_bias, visit.first_position(), stage, scores);
    const auto* int8_peaks = reinterpret_cast<const float*>(stage + F::kPeaksAt);
    const auto score = [&](int tile, int i, int position) {
      const float scaled = scores[tile][i] * scale_;
      return F::kInt8 && !F::kAddsBias ? scaled * int8_peaks[position] : scaled;
    };
    Word weights[kPageTiles / 2][4];
    softmax.weigh(visit, job.fold.window, score, int8_peaks + kPageTokens, weights);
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
        bias.rotations + std::ptrdiff_t{first_position} * F::kDim + 8 * lane_index();
    const auto* int8_peaks = reinterpret_cast<const float*>(stage + F::kPeaksAt);
    const float unit = fast_reciprocal(127 * static_cast<float>(bias.peak));
    RC_UNROLL for (int i = 0; i < 4 * kPageTiles; ++i) {
      scores[i / 4][i % 4] *= int8_peaks[i / 4 * 8 + lane_column() + i % 2] * unit;
    }
    RC_UNROLL for (int slice = 0; slice < F::kDim / 32; ++slice) {
      RC_UNROLL for (int tile = 0; tile < kPageTiles; ++tile) {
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

template <class F>
__global__ void __launch_bounds__(F::kThreads, F::kBlocksAtOnce)
    attention_kernel(const Attend job) {
  for_each_task<F::kQueries>(job, [&](const BlockTask& work) {
    const int first = work.first_query + uniform(warp_index()) * kWarpQueries;
    const RowRange rows(work, first, kWarpQueries);
    const bool has_queries = work.has_query(first);
    WarpAttention<F> attention(job, work, first);
    for_each_page<F>(
        job, work,
        [&](const ScheduledVisit& visit, int /*part*/, std::byte* stage) {
          load_page<F, F::kThreads>(job.pages.page(visit.slot) + work.head_offset,
                                    visit.positions(), stage);
        },
        [&](const ScheduledVisit& visit, int /*part*/, const std::byte* stage) {
          if (rows.sees(visit)) attention.visit(job, visit, stage);
          if (visit.ends_span != 0 && has_queries) attention.softmax.end_span(job, visit, 0);
        });
    attention.softmax.end_task(job);
  });
}

template <int kDim, int kQueries>
Launch launch_size(const Attend& job) {
  const auto launch = [&]<class F>(F /*format*/) {
    return Launch(handle_of(attention_kernel<F>), job.blocks, F::kThreads, kPipelineBytes<F>, job);
  };
  if constexpr (kQueries == kFewQueries) {
    if (job.key_bias.rotations) return launch(Format<kDim, KvFormat::kInt8, kQueries, true>{});
  }
  return job.pages.format == KvFormat::kInt8
             ? launch(Format<kDim, KvFormat::kInt8, kQueries, false>{})
             : launch(Format<kDim, KvFormat::kF16, kQueries, false>{});
}

// A thread folds four dimensions of one head of one query.
__global__ void __launch_bounds__(kFoldThreads) fold_kernel(const FoldSpans job) {
  let_next_kernel_start();
  const int index = block_index() * kFoldThreads + thread_index();
  const int place = index % (job.padded_dim / 4) * 4;
  const int head = index / (job.padded_dim / 4) % job.heads.queries;
  const int which = index / (job.padded_dim / 4) / job.heads.queries;
  const bool exists = which < job.queries.size() && span_result_dim(place) < job.heads.dim;
  const ScheduledQuery query = exists ? job.queries[which] : ScheduledQuery{};
  SpanFold<2> fold;
  fold.start(job.sinks, head);
  wait_for_earlier_kernels();
  if (!exists) return;

  // This many spans are loaded together, so that a long context does not wait for memory once for
  // each span.
  constexpr int kBatch = 16;
  const int end = query.position / kSpanTokens + 1;
  for (int first = first_span_of(query.position, job.window); first < end; first += kBatch) {
    SpanWeight weights[kBatch] = {};
    FourHalves values[kBatch] = {};
    RC_UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i >= end) continue;
      const std::ptrdiff_t at =
          std::ptrdiff_t{query.results + first + i} * job.heads.queries + head;
      weights[i] = job.results.weights[at];
      values[i] = load<FourHalves>(job.results.values + at * job.padded_dim + place);
    }
    RC_UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i < end)
        fold.add(weights[i], [&](int pair) { return pair == 0 ? values[i].low : values[i].high; });
    }
  }
  fold.write(job, query.row, head, span_result_dim(place));
}

}  // namespace

Launch launch_of(const Attend& job) {
  const bool is_small = job.pages.padded_dim == 64;
  if (job.kind == TaskKind::kFew)
    return is_small ? launch_size<64, kFewQueries>(job) : launch_size<128, kFewQueries>(job);
  return is_small ? launch_size<64, kManyQueries>(job) : launch_size<128, kManyQueries>(job);
}

Launch launch_of(const FoldSpans& job) {
  const std::int64_t threads =
      std::int64_t{job.query_count} * job.heads.queries * (job.padded_dim / 4);
  const auto blocks = static_cast<int>(ceil_div<std::int64_t>(threads, kFoldThreads));
  return {handle_of(fold_kernel), blocks, kFoldThreads, 0, job};
}

}  // namespace reasoning_core::cuda
