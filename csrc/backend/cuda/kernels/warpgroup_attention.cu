// Attention for many queries on Hopper. It has the bits of attention.cu, but a warpgroup's tensor
// cores read a page from shared memory once, where four warps would each load it for themselves.
//
// One warpgroup fills a ring with pages, running ahead from task to task. The other two have 64
// queries each. Nothing keeps them in step, so one weighs its scores while the other multiplies.
// A stage has two pages of one span, since the waits around a product cost as much as its work.
#include "backend/cuda/kernels/narrow_attention.h"
#include "backend/cuda/kernels/warpgroup.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kConsumerWarps = kManyQueries / kWarpQueries;
constexpr int kThreads = kConsumerWarps * kWarpLanes + kWarpgroupLanes;
constexpr int kStages = 4;

struct VisitPair {
  ScheduledVisit visits[2];
};

// A stage has the keys of both pages, and then their values. Shared memory holds the ring, the
// visits of each stage, and then the sums of the folds.
template <int kDim>
struct Format : NarrowPage<kDim, KvFormat::kF16> {
  static constexpr bool kFolds = true;
  static constexpr int kKeyBytes = kPageTokens * kDim * sizeof(Half);
  static constexpr int kPairBytes = 4 * kKeyBytes;
  static constexpr int kVisitsAt = Ring::shared_bytes(kStages, kPairBytes);
  static constexpr int kSumsAt = kVisitsAt + kStages * sizeof(VisitPair);
  static constexpr int kSharedBytes = kSumsAt + kManyQueries * kDim * sizeof(float);

  RC_DEVICE static VisitPair& pair_of(const Ring& ring) {
    return reinterpret_cast<VisitPair*>(shared_memory() + kVisitsAt)[ring.index()];
  }

  struct FoldSums {
    RC_DEVICE FourFloats& at(int query, int quad) {
      return reinterpret_cast<FourFloats*>(
          shared_memory() +
          kSumsAt)[(2 * quad + query) * kConsumerWarps * kWarpLanes + thread_index()];
    }
  };
  using Softmax = OnlineSoftmax<Format, FoldSums>;
};

// The last page of a span may have no partner. Its stage then gets zeros, which no query sees.
template <class F>
RC_DEVICE void produce(const Attend& job, const BlockTask& work, Ring& ring) {
  const ScheduledVisit* visits = job.visits.data();
  wait_for_earlier_kernels();
  for (int index = work.task.first_visit; index < work.task.end_visit; ring.advance()) {
    ring.wait_until_emptied();
    bool exists = true;
    RC_DO_NOT_UNROLL for (int half = 0; half < 2; ++half) {
      const ScheduledVisit* own = visits + index - (exists ? 0 : 1);
      const ScheduledVisit visit = *own;
      load_page<F, kWarpgroupLanes, F::kKeyBytes>(job.pages.page(visit.slot) + work.head_offset,
                                                  exists ? visit.positions() : 0,
                                                  ring.stage() + half * F::kKeyBytes);
      if (thread_index() == kThreads - 1) copy_async(&F::pair_of(ring).visits[half], own, exists);
      index += exists ? 1 : 0;
      exists = visit.ends_span == 0;
    }
    arrive_after_copies(ring.filled());
  }
}

// Starts to add the values of one of a stage's pages.
template <class F>
RC_DEVICE void add_values(std::uint64_t stage, int half, const Word (&weights)[kPageTiles / 2][4],
                          typename F::Softmax& softmax) {
  pin_sums(softmax.values);
  begin_products();
  RC_UNROLL for (int step = 0; step < kPageTiles / 2; ++step) {
    const int offset = (2 + half) * F::kKeyBytes + step * F::kKeyBytes / 2;
    warpgroup_mma<OperandType::kF16, true>(softmax.values, weights[step], moved_by(stage, offset));
  }
  commit_products();
}

// The first page's values are added while the second's scores are weighed.
template <class F>
RC_DEVICE void visit_pair(const Attend& job, const VisitPair& pair, const std::byte* start,
                          const Word (&q)[F::kDim / 16][4], typename F::Softmax& softmax) {
  const std::uint64_t stage = describe_tile<F::kRowChunks>(start);
  float scores[2 * kPageTiles][4] = {};
  publish_shared_memory();
  pin_sums(scores);
  begin_products();
  RC_UNROLL for (int step = 0; step < F::kDim / 16; ++step) {
    const int offset = step / 4 * kBlockBytes + step % 4 * 2 * kChunkBytes;
    warpgroup_mma<OperandType::kF16, false>(scores, q[step], moved_by(stage, offset));
  }
  commit_products();
  finish_products(scores);

  Word weights[2][kPageTiles / 2][4];
  RC_UNROLL for (int half = 0; half < 2; ++half) {
    const auto score = [&](int tile, int i, int /*position*/) {
      return scores[half * kPageTiles + tile][i] * job.scale;
    };
    softmax.weigh(pair.visits[half], job.fold.window, score, nullptr, weights[half], [&] {
      if (half == 1) finish_products(softmax.values);
    });
    add_values<F>(stage, half, weights[half], softmax);
  }
  finish_products(softmax.values);
}

template <class F>
RC_DEVICE void consume(const Attend& job, const BlockTask& work, Ring& ring) {
  constexpr int kTogether = kWarpgroupWarps * kWarpQueries;
  const int first = work.first_query + uniform(warp_index()) * kWarpQueries;
  const RowRange rows(work, first / kTogether * kTogether, kTogether);
  typename F::Softmax softmax(job, work, first);
  Word q[F::kDim / 16][4];
  load_queries<F>(job, softmax, q);
  for (int left = work.task.end_visit - work.task.first_visit; left > 0; ring.advance()) {
    ring.wait_until_filled();
    const VisitPair pair = F::pair_of(ring);
    const auto& [one, other] = pair.visits;
    if (rows.sees(one) || rows.sees(other)) visit_pair<F>(job, pair, ring.stage(), q, softmax);
    if (is_elected()) arrive(ring.emptied());
    if (one.ends_span + other.ends_span != 0) softmax.end_span(job, one, 0);
    left -= 2 - one.ends_span;
  }
  softmax.end_task(job, 0);
}

template <class F>
__global__ void __launch_bounds__(kThreads, 1) warpgroup_attention_kernel(const Attend job) {
  Ring ring(kStages, F::kPairBytes);
  ring.start(kWarpgroupLanes, kConsumerWarps);
  if (uniform(warp_index()) < kConsumerWarps) {
    grow_registers<224>();
    for_each_task<kManyQueries>(job, [&](const BlockTask& work) { consume<F>(job, work, ring); });
  } else {
    shrink_registers<56>();
    for_each_task<kManyQueries>(job, [&](const BlockTask& work) { produce<F>(job, work, ring); });
    // A thread must outlast its copies.
    commit_copies();
    wait_for_copies<0>();
  }
}

template <class F>
Launch launch_format(const Attend& job) {
  return {handle_of(warpgroup_attention_kernel<F>), job.blocks, kThreads, F::kSharedBytes, job};
}

}  // namespace

Launch warpgroup_launch_of(const Attend& job) {
  return job.pages.padded_dim == 64 ? launch_format<Format<64>>(job)
                                    : launch_format<Format<128>>(job);
}

}  // namespace reasoning_core::cuda
