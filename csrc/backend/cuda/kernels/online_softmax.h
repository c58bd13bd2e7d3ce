// What the kernels of narrow and of wide attention share: a warp's softmax over a task's pages.
#pragma once

#include "backend/cuda/kernels/span_fold.h"
#include "backend/cuda/kernels/task_walk.h"

namespace reasoning_core::cuda {

constexpr int kWarpQueries = 16;
constexpr int kPageTiles = kPageTokens / 8;

// Returns the first of this lane's two columns in each tile of 8.
RC_DEVICE int lane_column() { return lane_index() % 4 * 2; }

// A "slice" is the F::kSliceTiles tiles of 8 dimensions that one ldmatrix instruction loads. This
// loads one slice of 8 rows of the page as float16. Each of `tiles` is half of an operand B of
// mma().
template <class F, bool kTransposed>
RC_DEVICE void load_slice(const std::byte* stage, int first_row, int slice,
                          Word (&tiles)[F::kSliceTiles]) {
  Word words[4];
  load_swizzled<F::kRowChunks, kTransposed>(words, stage, first_row, slice);
  RC_UNROLL for (int i = 0; i < 4; ++i) {
    if constexpr (F::kInt8) {
      tiles[2 * i] = widen_even_bytes(words[i]);
      tiles[2 * i + 1] = widen_odd_bytes(words[i]);
    } else {
      tiles[i] = words[i];
    }
  }
}

// An OnlineSoftmax holds one lane's part of the state of its warp's 16 queries, for F::kSlices
// slices of the values. Each lane has two of the queries, which are 8 apart, and a quarter of the
// dimensions.
template <class F>
class OnlineSoftmax {
 public:
  static constexpr int kValueTiles = F::kSlices * F::kSliceTiles;
  using Weights = Word[kPageTiles / 2][4];

  // `first` is the index of the warp's first query within the task.
  RC_DEVICE OnlineSoftmax(const Attend& job, const BlockTask& work, int first)
      : work_(&work), first_(first) {
    RC_UNROLL for (int r = 0; r < 2; ++r) {
      const int index = first + 8 * r + lane_index() / 4;
      // Lanes past the task's end repeat its last query, at a position that sees nothing.
      row_[r] = std::min(index / work.group, work.task.end - work.task.begin - 1);
      position_[r] = work.has_query(index) ? query(job, r).position : -1;
      if constexpr (F::kFolds) folds_[r].start(job.fold.sinks, head(r));
    }
  }

  // Returns the index of one of this lane's two queries among all the step's rows and heads.
  RC_DEVICE std::ptrdiff_t query_index(const Attend& job, int r) const {
    return std::ptrdiff_t{query(job, r).row} * job.fold.heads.queries + head(r);
  }

  // Turns a page's scores into softmax weights. score(tile, i, position) gives element i of a
  // tile's sums, in base 2.
  template <class Score>
  RC_DEVICE void weigh(const ScheduledVisit& visit, int window, const Score& score,
                       const float* value_peaks, Weights& weights) {
    // Each query sees the `window` positions of the page that end with `last`.
    int last[2];
    float own[2][kOwnScores];
    RC_UNROLL for (int r = 0; r < 2; ++r) {
      const bool sees_page = row_[r] >= visit.begin() && row_[r] < visit.end();
      last[r] = sees_page ? position_[r] - visit.first_position() : -1;
      RC_UNROLL for (int i = 0; i < kOwnScores; ++i) {
        own[r][i] = score(i / 2, 2 * r + i % 2, position_of(i));
      }
    }
    if (any_lane(std::min(last[0], last[1]) < kPageTokens - 1 ||
                 std::max(last[0], last[1]) >= window))
      mask(own, last, window);
    raise_peaks(own);
    RC_UNROLL for (int r = 0; r < 2; ++r) {
      RC_UNROLL for (int i = 0; i < kOwnScores; ++i) {
        own[r][i] = fast_exp2(own[r][i] - peak_[r]);
        weight_[r] += own[r][i];
        if (F::kInt8 && position_of(i) <= last[r]) own[r][i] *= value_peaks[position_of(i)];
      }
      RC_UNROLL for (int tile = 0; tile < kPageTiles; ++tile) {
        weights[tile / 2][tile % 2 * 2 + r] = pack_halves(own[r][2 * tile], own[r][2 * tile + 1]);
      }
    }
  }

  // The page's values are the stage's rows from `first_row` on.
  RC_DEVICE void add_values(const std::byte* stage, int first_row, int first_slice,
                            const Weights& weights) {
    RC_UNROLL for (int step = 0; step < kPageTiles / 2; ++step) {
      RC_UNROLL for (int slice = 0; slice < F::kSlices; ++slice) {
        Word early[F::kSliceTiles];
        Word late[F::kSliceTiles];
        load_slice<F, true>(stage, first_row + 16 * step, first_slice + slice, early);
        load_slice<F, true>(stage, first_row + 16 * step + 8, first_slice + slice, late);
        RC_UNROLL for (int i = 0; i < F::kSliceTiles; ++i) {
          mma(values[slice * F::kSliceTiles + i], weights[step], early[i], late[i]);
        }
      }
    }
  }

  // Folds or stores the results of the span that `visit` ends, and starts afresh. This warp has the
  // dimensions from `first_dim` on.
  RC_DEVICE void end_span(const Attend& job, const ScheduledVisit& visit, int first_dim) {
    const int span = visit.first_position() / kSpanTokens;
    RC_UNROLL for (int r = 0; r < 2; ++r) {
      const SpanWeight total{peak_[r], reduce_lanes<4>(weight_[r], Sum{})};
      const float scale = fast_reciprocal(F::kInt8 ? 127 * total.weight : total.weight);
      const auto pair_at = [&](int tile) {
        return pack_halves(values[tile][2 * r] * scale, values[tile][2 * r + 1] * scale);
      };
      if (span >= first_span_of(position_[r], job.fold.window) &&
          span * kSpanTokens <= position_[r]) {
        const int results = query(job, r).results;
        if (!F::kFolds || results != kFoldedInBlock) {
          store_span(job.fold, results + span, head(r), first_dim, total, pair_at);
        } else if constexpr (F::kFolds) {
          folds_[r].add(total, pair_at);
        }
      }
      peak_[r] = kNoPeak;
      weight_[r] = 0;
      RC_UNROLL for (auto& tile : values) tile[2 * r] = tile[2 * r + 1] = 0;
    }
  }

  RC_DEVICE void end_task(const Attend& job) const {
    RC_UNROLL for (int r = 0; r < (F::kFolds ? 2 : 0); ++r) {
      if (position_[r] >= 0 && query(job, r).results == kFoldedInBlock)
        folds_[r].write(job.fold, query(job, r).row, head(r), lane_column());
    }
  }

  float values[kValueTiles][4] = {};

 private:
  static constexpr int kOwnScores = 2 * kPageTiles;
  // The peak starts finite, so that a page that is wholly masked gives weights of 0 and not NaN.
  static constexpr float kNoPeak = -1e30F;
  // Raising a peak rescales all the values, so it waits for a score that exceeds it by more than
  // this. Weights can then reach 256. int8 has no slack, since its weights are multiplied by the
  // values' peaks and could overflow float16.
  static constexpr float kSlack = F::kInt8 ? 0 : 8;

  RC_DEVICE static int position_of(int i) { return i / 2 * 8 + lane_column() + i % 2; }

  RC_DEVICE int head(int r) const {
    return work_->kv_head * work_->group + (first_ + 8 * r + lane_index() / 4) % work_->group;
  }

  RC_DEVICE const ScheduledQuery& query(const Attend& job, int r) const {
    return job.fold.queries[work_->task.begin + row_[r]];
  }

  RC_DEVICE static void mask(float (&own)[2][kOwnScores], const int (&last)[2], int window) {
    RC_UNROLL for (int i = 0; i < 2 * kOwnScores; ++i) {
      const int behind = last[i % 2] - position_of(i / 2);
      if (behind < 0 || behind >= window) own[i % 2][i / 2] = -kInfinity;
    }
  }

  // A query whose peak stays is multiplied by exactly 1, so the warp's other queries do not matter.
  RC_DEVICE void raise_peaks(const float (&own)[2][kOwnScores]) {
    float best[2] = {own[0][0], own[1][0]};
    RC_UNROLL for (int i = 2; i < 2 * kOwnScores; ++i) best[i % 2] =
        fmaxf(best[i % 2], own[i % 2][i / 2]);
    if (!any_lane(best[0] > peak_[0] + kSlack || best[1] > peak_[1] + kSlack)) return;
    RC_UNROLL for (int r = 0; r < 2; ++r) {
      const float highest = reduce_lanes<4>(best[r], Max{});
      const float peak = highest > peak_[r] + kSlack ? highest : peak_[r];
      const float factor = fast_exp2(peak_[r] - peak);
      peak_[r] = peak;
      weight_[r] *= factor;
      RC_UNROLL for (auto& tile : values) {
        tile[2 * r] *= factor;
        tile[2 * r + 1] *= factor;
      }
    }
  }

  template <class PairAt>
  RC_DEVICE static void store_span(const FoldSpans& job, int entry, int head, int first_dim,
                                   SpanWeight total, const PairAt& pair_at) {
    const std::ptrdiff_t place = std::ptrdiff_t{entry} * job.heads.queries + head;
    if (first_dim + lane_column() == 0) job.results.weights[place] = total;
    Half* to = job.results.values + place * F::kDim + first_dim + 4 * lane_column();
    RC_UNROLL for (int tile = 0; tile < kValueTiles; tile += 4) {
      store(to + 8 * tile,
            Chunk{{pair_at(tile), pair_at(tile + 1), pair_at(tile + 2), pair_at(tile + 3)}});
    }
  }

  const BlockTask* work_;
  int first_;
  // These are the two queries' rows within the task, and their positions.
  int row_[2], position_[2];
  float peak_[2] = {kNoPeak, kNoPeak};
  // These sums of softmax weights cover only this lane's columns. end_span() adds up the four lanes
  // of a query.
  float weight_[2] = {};
  SpanFold<F::kFolds ? kValueTiles : 1> folds_[2];
};

}  // namespace reasoning_core::cuda
