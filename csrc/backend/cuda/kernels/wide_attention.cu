// The kernels for heads of 256 and 512, and for latent attention, in which a page's latents are
// both its keys and its values. The fold_kernel of attention.cu merges the results of their spans.
//
// A query and its result are too wide for one warp's registers. So four warps share 16 queries, and
// each takes a quarter of the dimensions: it multiplies that quarter of the keys, learns the
// others' partial scores through shared memory, and sums that quarter of the values.
#include "backend/cuda/kernels/online_softmax.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kQuarters = 4;
constexpr int kWarps = kWideQueries / kWarpQueries * kQuarters;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kRotaryChunks = kRotaryBytes / kChunkBytes;
static_assert(kQuarters == kPageTiles, "Each warp scores the rotary keys of one tile of a page.");

// What one warp tells the other three about a page.
struct PartialScores {
  FourFloats tiles[kPageTiles][kWarpLanes];
  FourFloats rotary[kWarpLanes];
};

// Shared memory holds the pipeline, whose stages are swizzled, and then each warp's
// PartialScores. A stage has a page of latents. Otherwise it has a page's keys or its values,
// since two whole pages would not fit.
template <int kPaddedDim, KvFormat kFormat, bool kIsLatent>
struct Format {
  // More stages would not fit the 99 KiB that sm_86 and sm_89 allow a block.
  static constexpr int kStages = 2;
  static constexpr bool kFolds = false;
  static constexpr bool kLatent = kIsLatent;
  static constexpr int kDim = kPaddedDim;
  static constexpr bool kInt8 = kFormat == KvFormat::kInt8;
  static constexpr int kRowChunks = position_bytes(kDim, kFormat) / kChunkBytes;
  static constexpr int kRowsBytes = kPageTokens * kRowChunks * kChunkBytes;
  static constexpr int kPeaksAt = kRowsBytes + (kLatent ? kPageTokens * kRotaryBytes : 0);
  static constexpr int kPeakBytes =
      kInt8 ? (kLatent ? 1 : 2) * kPageTokens * int{sizeof(float)} : 0;
  static constexpr int kStageBytes = kPeaksAt + kPeakBytes;
  static constexpr int kStagesInPage = kLatent ? 1 : 2;
  static constexpr int kWarpDim = kDim / kQuarters;
  static constexpr int kSliceTiles = kInt8 ? 8 : 4;
  static constexpr int kSlices = kWarpDim / 8 / kSliceTiles;
};

// Starts to copy a matrix with a row for each position. Rows from `positions` on become zeros.
template <int kChunks>
RC_DEVICE void load_rows(const std::byte* from, int positions, std::byte* to) {
  for (int chunk = thread_index(); chunk < kPageTokens * kChunks; chunk += kThreads) {
    const int row = chunk / kChunks;
    copy_async(to + swizzled<kChunks>(row, chunk % kChunks), from + chunk * kChunkBytes,
               row < positions);
  }
}

// `half` is 0 for the keys or the latents, and 1 for the values.
template <class F>
RC_DEVICE void load_stage(const std::byte* page, int half, int positions, std::byte* stage) {
  load_rows<F::kRowChunks>(page + half * F::kRowsBytes, positions, stage);
  if (F::kLatent) load_rows<kRotaryChunks>(page + F::kRowsBytes, positions, stage + F::kRowsBytes);
  const int at = thread_index() * kChunkBytes;
  if (at < F::kPeakBytes)
    copy_async(stage + F::kPeaksAt + at, page + F::kStagesInPage * F::kPeaksAt + at);
}

// One lane's part of its warp's quarter of 16 queries.
template <class F>
class QuarterAttention {
 public:
  RC_DEVICE QuarterAttention(const Attend& job, const BlockTask& work, int first)
      : softmax(job, work, first), scale_(job.scale) {
    wait_for_earlier_kernels();
    RC_UNROLL for (int r = 0; r < 2; ++r) {
      constexpr int kWidth = F::kDim + (F::kLatent ? kPaddedRotary : 0);
      const Half* query = job.q + softmax.query_index(job, r) * kWidth + lane_column();
      RC_UNROLL for (int tile = 0; tile < F::kWarpDim / 8; ++tile) {
        query_[tile / 2][tile % 2 * 2 + r] = load<Word>(query + quarter() * F::kWarpDim + 8 * tile);
      }
      RC_UNROLL for (int tile = 0; tile < (F::kLatent ? kPaddedRotary / 8 : 0); ++tile) {
        rotary_[tile / 2][tile % 2 * 2 + r] = load<Word>(query + F::kDim + 8 * tile);
      }
    }
  }

  RC_DEVICE static int quarter() { return warp_index() % kQuarters; }

  RC_DEVICE void score(const std::byte* stage, PartialScores& own) const {
    FourFloats sums[kPageTiles] = {};
    RC_UNROLL for (int slice = 0; slice < F::kSlices; ++slice) {
      RC_UNROLL for (int tile = 0; tile < kPageTiles; ++tile) {
        Word keys[F::kSliceTiles];
        load_slice<F, false>(stage, 8 * tile, quarter() * F::kSlices + slice, keys);
        RC_UNROLL for (int i = 0; i < F::kSliceTiles; i += 2) {
          mma(sums[tile].values, query_[(slice * F::kSliceTiles + i) / 2], keys[i], keys[i + 1]);
        }
      }
    }
    RC_UNROLL for (int tile = 0; tile < kPageTiles; ++tile) own.tiles[tile][lane_index()] =
        sums[tile];
    FourFloats rotary{};
    RC_UNROLL for (int slice = 0; slice < (F::kLatent ? kRotaryChunks / 4 : 0); ++slice) {
      Word keys[4];
      load_swizzled<kRotaryChunks>(keys, stage + F::kRowsBytes, 8 * quarter(), slice);
      mma(rotary.values, rotary_[2 * slice], keys[0], keys[1]);
      mma(rotary.values, rotary_[2 * slice + 1], keys[2], keys[3]);
    }
    own.rotary[lane_index()] = rotary;
  }

  // All four warps add the partial scores in the same order, and so find the same weights.
  RC_DEVICE void add_page(const ScheduledVisit& visit, int window, const std::byte* stage,
                          const PartialScores* quarters) {
    const auto* int8_peaks = reinterpret_cast<const float*>(stage + F::kPeaksAt);
    FourFloats scores[kPageTiles] = {};
    RC_UNROLL for (int tile = 0; tile < kPageTiles; ++tile) {
      float (&sums)[4] = scores[tile].values;
      RC_UNROLL for (int other = 0; other < kQuarters; ++other) {
        const FourFloats part = quarters[other].tiles[tile][lane_index()];
        RC_UNROLL for (int i = 0; i < 4; ++i) sums[i] += part.values[i];
      }
      const FourFloats rotary = quarters[tile].rotary[lane_index()];
      RC_UNROLL for (int i = 0; i < 4; ++i) {
        if (F::kInt8) sums[i] *= int8_peaks[8 * tile + lane_column() + i % 2] * (1.0F / 127);
        sums[i] = (sums[i] + rotary.values[i]) * scale_;
      }
    }
    Word weights[kPageTiles / 2][4];
    softmax.weigh(
        visit, window, [&](int tile, int i, int /*position*/) { return scores[tile].values[i]; },
        int8_peaks + (F::kLatent ? 0 : kPageTokens), weights);
    softmax.add_values(stage, 0, quarter() * F::kSlices, weights);
  }

  OnlineSoftmax<F> softmax;

 private:
  // This factor turns the dot product of a query and a key into a score in base 2.
  float scale_;
  Word query_[F::kWarpDim / 16][4];
  Word rotary_[kPaddedRotary / 16][4];
};

template <class F>
__global__ void __launch_bounds__(kThreads, 1) wide_attention_kernel(const Attend job) {
  auto* partials = reinterpret_cast<PartialScores*>(shared_memory() + kPipelineBytes<F>);
  for_each_task<kWideQueries>(job, [&](const BlockTask& work) {
    const int first = work.first_query + warp_index() / kQuarters * kWarpQueries;
    const RowRange rows(work, first, kWarpQueries);
    QuarterAttention<F> attention(job, work, first);
    for_each_page<F>(
        job, work,
        [&](const ScheduledVisit& visit, int half, std::byte* stage) {
          load_stage<F>(job.pages.page(visit.slot) + work.head_offset, half, visit.positions(),
                        stage);
        },
        [&](const ScheduledVisit& visit, int half, const std::byte* stage) {
          if (rows.sees(visit) && half == 0) attention.score(stage, partials[warp_index()]);
          // Between the keys and the values, the pipeline has a barrier of its own.
          if (F::kLatent) sync_block();
          if (half < F::kStagesInPage - 1) return;
          if (rows.sees(visit)) {
            attention.add_page(visit, job.fold.window, stage,
                               partials + warp_index() - attention.quarter());
          }
          if (visit.ends_span != 0)
            attention.softmax.end_span(job, visit, attention.quarter() * F::kWarpDim);
        });
  });
}

template <int kDim, bool kLatent>
Launch launch_size(const Attend& job) {
  const auto launch = [&]<class F>(F /*format*/) {
    return Launch(handle_of(wide_attention_kernel<F>), job.blocks, kThreads,
                  kPipelineBytes<F> + kWarps * sizeof(PartialScores), job);
  };
  return job.pages.format == KvFormat::kInt8 ? launch(Format<kDim, KvFormat::kInt8, kLatent>{})
                                             : launch(Format<kDim, KvFormat::kF16, kLatent>{});
}

}  // namespace

Launch wide_launch_of(const Attend& job) {
  const bool is_smaller = job.pages.padded_dim == 256;
  if (job.pages.is_latent != 0)
    return is_smaller ? launch_size<256, true>(job) : launch_size<512, true>(job);
  return is_smaller ? launch_size<256, false>(job) : launch_size<512, false>(job);
}

}  // namespace reasoning_core::cuda
