// The kernel for latent attention, in which a page's latents are both its keys and its values. It
// writes the same waves as attention.cu, whose fold_kernel then merges them.
//
// A query and its result are too wide for one warp's registers. So four warps share 16 queries, and
// each takes a quarter of the latent: it multiplies that quarter of the keys, learns the others'
// partial scores through shared memory, and sums that quarter of the values.
#include "backend/cuda/kernels/online_softmax.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kQuarters = 4;
constexpr int kBlockQueries = 32;
constexpr int kWarps = kBlockQueries / kWarpQueries * kQuarters;
constexpr int kThreads = kWarps * kWarpLanes;
// More stages would not fit the 99 KiB that sm_86 and sm_89 allow a block.
constexpr int kStages = 2;
constexpr int kRotaryChunks = kRotaryBytes / kChunkBytes;
static_assert(kQuarters == kPageTiles, "Each warp scores the rotary keys of one tile of a page.");

// What one warp tells the other three about a page.
struct PartialScores {
  FourFloats latent[kPageTiles][kWarpLanes];
  FourFloats rotary[kWarpLanes];
};

// Shared memory holds kStages pages, which are swizzled, then each warp's PartialScores, and then
// the task's visits.
template <int kPaddedDim, KvFormat kFormat>
struct Format {
  static constexpr int kDim = kPaddedDim;
  static constexpr bool kInt8 = kFormat == KvFormat::kInt8;
  static constexpr int kRowChunks = position_bytes(kDim, kFormat) / kChunkBytes;
  static constexpr int kRotaryAt = kPageTokens * kRowChunks * kChunkBytes;
  static constexpr int kPeaksAt = kRotaryAt + kPageTokens * kRotaryBytes;
  static constexpr int kStageBytes = latent_bytes(kDim, kFormat);
  static constexpr int kVisitsAt = kStages * kStageBytes + kWarps * sizeof(PartialScores);
  static constexpr int kSharedBytes = kVisitsAt + kTaskVisits * sizeof(Visit);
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

template <class F>
RC_DEVICE void load_page(const std::byte* page, int positions, std::byte* stage) {
  load_rows<F::kRowChunks>(page, positions, stage);
  load_rows<kRotaryChunks>(page + F::kRotaryAt, positions, stage + F::kRotaryAt);
  const int peaks = F::kPeaksAt + thread_index() * kChunkBytes;
  if (F::kInt8 && peaks < F::kStageBytes) copy_async(stage + peaks, page + peaks);
}

// One lane's part of its warp's quarter of 16 queries.
template <class F>
class QuarterAttention {
 public:
  RC_DEVICE QuarterAttention(const Attend& job, const Task& task, int first) {
    softmax.start(job, task, 0, first, [&](int r, std::ptrdiff_t index) {
      const Half* query = job.q + index * (F::kDim + kPaddedRotary) + lane_column();
      RC_UNROLL for (int tile = 0; tile < F::kWarpDim / 8; ++tile) {
        latent_[tile / 2][tile % 2 * 2 + r] =
            load<Word>(query + quarter() * F::kWarpDim + 8 * tile);
      }
      RC_UNROLL for (int tile = 0; tile < kPaddedRotary / 8; ++tile) {
        rotary_[tile / 2][tile % 2 * 2 + r] = load<Word>(query + F::kDim + 8 * tile);
      }
    });
  }

  RC_DEVICE static int quarter() { return warp_index() % kQuarters; }

  RC_DEVICE void score(const std::byte* stage, PartialScores& own) const {
    FourFloats sums[kPageTiles] = {};
    RC_UNROLL for (int slice = 0; slice < F::kSlices; ++slice) {
      RC_UNROLL for (int tile = 0; tile < kPageTiles; ++tile) {
        Word keys[F::kSliceTiles];
        load_slice<F, false>(stage, 8 * tile, quarter() * F::kSlices + slice, keys);
        RC_UNROLL for (int i = 0; i < F::kSliceTiles; i += 2) {
          mma(sums[tile].values, latent_[(slice * F::kSliceTiles + i) / 2], keys[i], keys[i + 1]);
        }
      }
    }
    RC_UNROLL for (int tile = 0; tile < kPageTiles; ++tile) own.latent[tile][lane_index()] =
        sums[tile];
    FourFloats rotary{};
    RC_UNROLL for (int slice = 0; slice < kRotaryChunks / 4; ++slice) {
      Word keys[4];
      load_swizzled<kRotaryChunks>(keys, stage + F::kRotaryAt, 8 * quarter(), slice);
      mma(rotary.values, rotary_[2 * slice], keys[0], keys[1]);
      mma(rotary.values, rotary_[2 * slice + 1], keys[2], keys[3]);
    }
    own.rotary[lane_index()] = rotary;
  }

  // All four warps add the partial scores in the same order, and so find the same weights.
  RC_DEVICE void add_page(const Visit& visit, const std::byte* stage,
                          const PartialScores* quarters) {
    const auto* int8_peaks = reinterpret_cast<const float*>(stage + F::kPeaksAt);
    FourFloats scores[kPageTiles] = {};
    RC_UNROLL for (int tile = 0; tile < kPageTiles; ++tile) {
      float (&sums)[4] = scores[tile].values;
      RC_UNROLL for (int other = 0; other < kQuarters; ++other) {
        const FourFloats part = quarters[other].latent[tile][lane_index()];
        RC_UNROLL for (int i = 0; i < 4; ++i) sums[i] += part.values[i];
      }
      const FourFloats rotary = quarters[tile].rotary[lane_index()];
      RC_UNROLL for (int i = 0; i < 4; ++i) {
        if (F::kInt8) sums[i] *= int8_peaks[8 * tile + lane_column() + i % 2] * (1.0F / 127);
        sums[i] = (sums[i] + rotary.values[i]) * kLog2E;
      }
    }
    Word weights[kPageTiles / 2][4];
    softmax.weigh(
        visit, [&](int tile, int i, int /*position*/) { return scores[tile].values[i]; },
        int8_peaks, weights);
    softmax.add_values(stage, 0, quarter() * F::kSlices, weights);
  }

  OnlineSoftmax<F> softmax;

 private:
  Word latent_[F::kWarpDim / 16][4];
  Word rotary_[kPaddedRotary / 16][4];
};

// A task has at most kTileQueries queries, or else one row.
constexpr int blocks_in_task(const Heads& heads) {
  return ceil_div(std::max(heads.queries, +kTileQueries), +kBlockQueries);
}

template <class F>
__global__ void __launch_bounds__(kThreads, 1) latent_attention_kernel(const Attend job) {
  const int heads = job.heads.queries;
  const Task task = job.tasks[block_index() / blocks_in_task(job.heads)];
  const int block_first = block_index() % blocks_in_task(job.heads) * kBlockQueries;
  if (task.begin + block_first / heads >= task.end) return;
  const auto stage_at = [](int stage) { return shared_memory() + stage * F::kStageBytes; };
  auto* partials = reinterpret_cast<PartialScores*>(stage_at(kStages));
  auto* visits = reinterpret_cast<Visit*>(shared_memory() + F::kVisitsAt);
  const int visit_count = task.end_visit - task.first_visit;
  if (thread_index() < visit_count)
    visits[thread_index()] = job.visits[task.first_visit + thread_index()];
  const int first = block_first + warp_index() / kQuarters * kWarpQueries;
  const int warp_begin = task.begin + first / heads;
  const int warp_last = task.begin + (first + kWarpQueries - 1) / heads;
  QuarterAttention<F> attention(job, task, first);
  sync_block();

  pipeline<kStages>(
      visit_count,
      [&](int item, int stage) {
        load_page<F>(job.pages.head(visits[item].slot, 0), visits[item].positions, stage_at(stage));
      },
      [&](int item, int stage) {
        const Visit visit = visits[item];
        const bool sees_page = warp_begin < visit.end && warp_last >= visit.begin;
        if (sees_page) attention.score(stage_at(stage), partials[warp_index()]);
        sync_block();
        if (sees_page)
          attention.add_page(visit, stage_at(stage), partials + warp_index() - attention.quarter());
      });
  if (warp_begin < task.end)
    attention.softmax.write(job, task, 0, first, attention.quarter() * F::kWarpDim);
}

template <int kDim>
Launch launch_size(const Attend& job) {
  const auto launch = [&]<class F>(F /*format*/) {
    return Launch(handle_of(latent_attention_kernel<F>), job.task_count * blocks_in_task(job.heads),
                  kThreads, F::kSharedBytes, job);
  };
  return job.pages.format == KvFormat::kInt8 ? launch(Format<kDim, KvFormat::kInt8>{})
                                             : launch(Format<kDim, KvFormat::kF16>{});
}

}  // namespace

Launch latent_launch_of(const Attend& job) {
  return job.pages.padded_dim == 256 ? launch_size<256>(job) : launch_size<kLargestLatent>(job);
}

}  // namespace reasoning_core::cuda
