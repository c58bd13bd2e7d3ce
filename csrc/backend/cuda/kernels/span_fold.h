// The arithmetic that merges a query's spans. A block that has all of a query's spans does this in
// its registers, and fold_kernel does it for the other queries, with the same bits.
#pragma once

#include "backend/cuda/kernels/common.h"

namespace reasoning_core::cuda {

// This is the fold of one query's spans so far, for kPairs pairs of its dimensions.
template <int kPairs>
class SpanFold {
 public:
  // A sink is a first span that has one score and no value.
  RC_DEVICE void start(const float* sinks, int head) {
    total_ = sinks ? SpanWeight{sinks[head] * kLog2E, 1} : SpanWeight{-kInfinity, 0};
  }

  // pair_at(i) gives two of the span's values, as halves.
  template <class PairAt>
  RC_DEVICE void add(SpanWeight span, const PairAt& pair_at) {
    const float peak = fmaxf(total_.peak, span.peak);
    const float factor = fast_exp2(total_.peak - peak);
    const float weight = fast_exp2(span.peak - peak) * span.weight;
    RC_UNROLL for (int i = 0; i < kPairs; ++i) {
      const Word pair = pair_at(i);
      values_[i][0] = fmaf(values_[i][0], factor, weight * low_half(pair));
      values_[i][1] = fmaf(values_[i][1], factor, weight * high_half(pair));
    }
    total_ = {peak, fmaf(total_.weight, factor, weight)};
  }

  // Writes the pairs to a row of the output, where they lie 8 dimensions apart.
  RC_DEVICE void write(const FoldSpans& job, int row, int head, int first_dim) const {
    const float scale = fast_reciprocal(total_.weight);
    Half* to = job.out[row] + head * job.heads.dim + first_dim;
    RC_UNROLL for (int i = 0; i < kPairs; ++i) {
      if (first_dim + 8 * i >= job.heads.dim) continue;
      store(to + 8 * i, pack_operands(job.out.type, values_[i][0] * scale, values_[i][1] * scale));
    }
  }

 private:
  SpanWeight total_;
  float values_[kPairs][2] = {};
};

}  // namespace reasoning_core::cuda
