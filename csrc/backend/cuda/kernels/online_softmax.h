// What the kernels of narrow and of wide attention share: a warp's softmax over a task's pages.
#pragma once

#include "backend/cuda/kernels/common.h"

namespace reasoning_core::cuda {

using Task = AttentionPlan::Task;
using Visit = AttentionPlan::Visit;

constexpr int kWarpQueries = 16;
constexpr int kPageTiles = kPageTokens / 8;

// Returns the first of this lane's two columns in each tile of 8.
RC_DEVICE int lane_column() { return lane_index() % 4 * 2; }

// A "slice" is the dimensions that one ldmatrix instruction loads, which are F::kSliceTiles tiles
// of
// 8. This loads one slice of 8 rows of the page as float16. Each of `tiles` is half of an operand B
// of mma().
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
  using Weights = Word[kPageTiles / 2][4];

  // `first` is the index of the warp's first query within the task. Queries are numbered row by
  // row, and head by head within a row. use_query(r, index) is called for this lane's two, with
  // their indices among all the step's rows and heads.
  template <class UseQuery>
  RC_DEVICE void start(const Attend& job, const Task& task, int kv_head, int first,
                       const UseQuery& use_query) {
    const int group = job.heads.group();
    RC_UNROLL for (int r = 0; r < 2; ++r) {
      const int index = first + 8 * r + lane_index() / 4;
      query_[r] = task.begin + index / group;
      // Lanes past the task's end repeat its last query, and store nothing.
      const AttentionPlan::Query query = job.queries[std::min(query_[r], task.end - 1)];
      position_[r] = query.position;
      use_query(r, std::ptrdiff_t{query.row} * job.heads.queries + kv_head * group + index % group);
    }
  }

  // Turns a page's scores into softmax weights, and rescales the state to the new maximum.
  // score(tile, i, position) gives element i of a tile's sums, in base 2.
  template <class Score>
  RC_DEVICE void weigh(const Visit& visit, int window, const Score& score, const float* value_peaks,
                       Weights& weights) {
    RC_UNROLL for (int r = 0; r < 2; ++r) {
      const bool sees_page = query_[r] >= visit.begin && query_[r] < visit.end;
      weigh_query(r, sees_page ? position_[r] - visit.first_position : -1, window, score,
                  value_peaks, weights);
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
          mma(values_[slice * F::kSliceTiles + i], weights[step], early[i], late[i]);
        }
      }
    }
  }

  // Writes the results to the wave. This warp has the dimensions from `first_dim` on.
  RC_DEVICE void write(const Attend& job, const Task& task, int kv_head, int first,
                       int first_dim) const {
    const Wave& wave = job.wave;
    RC_UNROLL for (int r = 0; r < 2; ++r) {
      const float weight = reduce_lanes<4>(weight_[r], Sum{});
      if (query_[r] >= task.end) continue;
      const std::ptrdiff_t span = query_[r] * wave.spans + task.span - wave.first_span;
      const int head =
          (kv_head + task.begin - query_[r]) * job.heads.group() + first + 8 * r + lane_index() / 4;
      const std::ptrdiff_t place = span * job.heads.queries + head;
      if (first_dim + lane_column() == 0) wave.weights[place] = {peak_[r], weight};
      const float scale = 1 / (F::kInt8 ? 127 * weight : weight);
      RC_UNROLL for (int tile = 0; tile < kValueTiles; ++tile) {
        store(wave.values + place * F::kDim + first_dim + 8 * tile + lane_column(),
              pack_halves(values_[tile][2 * r] * scale, values_[tile][2 * r + 1] * scale));
      }
    }
  }

 private:
  static constexpr int kValueTiles = F::kSlices * F::kSliceTiles;

  // The query sees the `window` positions that end with `last`.
  template <class Score>
  RC_DEVICE void weigh_query(int r, int last, int window, const Score& score,
                             const float* value_peaks, Weights& weights) {
    const auto position_of = [](int i) { return i / 2 * 8 + lane_column() + i % 2; };
    float own[2 * kPageTiles];
    float peak = peak_[r];
    RC_UNROLL for (int i = 0; i < 2 * kPageTiles; ++i) {
      own[i] = score(i / 2, 2 * r + i % 2, position_of(i));
      if (position_of(i) > last || position_of(i) <= last - window) own[i] = -kInfinity;
      peak = fmaxf(peak, own[i]);
    }
    peak = reduce_lanes<4>(peak, Max{});
    const float factor = fast_exp2(peak_[r] - peak);
    peak_[r] = peak;
    weight_[r] *= factor;
    RC_UNROLL for (int tile = 0; tile < kValueTiles; ++tile) {
      values_[tile][2 * r] *= factor;
      values_[tile][2 * r + 1] *= factor;
    }
    RC_UNROLL for (int i = 0; i < 2 * kPageTiles; ++i) {
      own[i] = fast_exp2(own[i] - peak);
      weight_[r] += own[i];
      if (F::kInt8 && position_of(i) <= last) own[i] *= value_peaks[position_of(i)];
    }
    RC_UNROLL for (int tile = 0; tile < kPageTiles; ++tile) {
      weights[tile / 2][tile % 2 * 2 + r] = pack_halves(own[2 * tile], own[2 * tile + 1]);
    }
  }

  // These are the two queries' indices in AttentionPlan::queries.
  int query_[2];
  int position_[2];
  // These are the two queries' largest scores so far. They start finite, so that a page that is
  // wholly masked gives weights of 0 and not NaN.
  float peak_[2] = {-1e30F, -1e30F};
  // These sums of softmax weights cover only this lane's columns. write() adds up the four lanes of
  // a query.
  float weight_[2] = {};
  float values_[kValueTiles][4] = {};
};

}  // namespace reasoning_core::cuda
