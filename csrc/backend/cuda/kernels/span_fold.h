// The arithmetic that merges a query's spans. A block that has all of a query's spans does this in
// its registers, and fold_kernel does it for the other queries, with the same bits.
#pragma once

#include "backend/cuda/kernels/common.h"

namespace reasoning_core::cuda {

// A fold keeps its sums in registers, unless the kernel has none to spare.
template <int kQuads>
class InRegisters {
 public:
  RC_DEVICE FourFloats& at(int /*query*/, int quad) { return quads_[quad]; }

 private:
  FourFloats quads_[kQuads];
};

// This is the fold of one query's spans so far, for kQuads times four of its dimensions. `query`
// says which of the thread's queries it is.
template <int kQuads, class Sums = InRegisters<kQuads>>
class SpanFold {
 public:
  // A sink is a first span that has one score and no value.
  RC_DEVICE void start(int query, const float* sinks, int head) {
    total_ = sinks ? SpanWeight{sinks[head] * kLog2E, 1} : SpanWeight{-kInfinity, 0};
    RC_UNROLL for (int quad = 0; quad < kQuads; ++quad) sums_.at(query, quad) = {};
  }

  // pair_at(i) gives two of the span's values, as halves.
  template <class PairAt>
  RC_DEVICE void add(int query, SpanWeight span, const PairAt& pair_at) {
    const float peak = fmaxf(total_.peak, span.peak);
    const float factor = fast_exp2(total_.peak - peak);
    const float weight = fast_exp2(span.peak - peak) * span.weight;
    RC_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      FourFloats sums = sums_.at(query, quad);
      RC_UNROLL for (int i = 0; i < 4; ++i) {
        const Word pair = pair_at(2 * quad + i / 2);
        sums.values[i] =
            fmaf(sums.values[i], factor, weight * (i % 2 == 0 ? low_half(pair) : high_half(pair)));
      }
      sums_.at(query, quad) = sums;
    }
    total_ = {peak, fmaf(total_.weight, factor, weight)};
  }

  // Writes the pairs to a row of the output, where they lie 8 dimensions apart.
  RC_DEVICE void write(int query, const FoldSpans& job, int row, int head, int first_dim) {
    const float scale = fast_reciprocal(total_.weight);
    Half* to = job.out[row] + head * job.heads.dim + first_dim;
    RC_UNROLL for (int pair = 0; pair < 2 * kQuads; ++pair) {
      if (first_dim + 8 * pair >= job.heads.dim) continue;
      const float* sums = sums_.at(query, pair / 2).values + pair % 2 * 2;
      store(to + 8 * pair, pack_operands(job.out.type, sums[0] * scale, sums[1] * scale));
    }
  }

 private:
  SpanWeight total_;
  Sums sums_;
};

}  // namespace reasoning_core::cuda
