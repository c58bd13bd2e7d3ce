// Attention for many queries on Hopper. It has the bits of attention.cu, but a warpgroup's tensor
// cores read a page from shared memory once, where four warps would each load it for themselves.
//
// One warpgroup fills a ring with pages, running ahead from task to task. The other two have 64
// queries each. Nothing keeps them in step, so one weighs its scores while the other multiplies.
#include "backend/cuda/kernels/narrow_attention.h"
#include "backend/cuda/kernels/warpgroup.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kConsumerWarps = kManyQueries / kWarpQueries;
constexpr int kThreads = kConsumerWarps * kWarpLanes + kWarpgroupLanes;
constexpr int kStages = 8;

// Shared memory holds the ring, and then the visit of each stage.
template <int kDim>
struct Format : NarrowPage<kDim, KvFormat::kF16> {
  static constexpr bool kFolds = true;
  static constexpr int kVisitsAt = Ring::shared_bytes(kStages, Format::kStageBytes);
  static constexpr int kSharedBytes = kVisitsAt + kStages * sizeof(ScheduledVisit);

  RC_DEVICE static ScheduledVisit* visit_of(const Ring& ring) {
    return reinterpret_cast<ScheduledVisit*>(shared_memory() + kVisitsAt) + ring.index();
  }
};

template <class F>
RC_DEVICE void produce(const Attend& job, const BlockTask& work, Ring& ring) {
  const ScheduledVisit* visits = job.visits.data();
  ScheduledVisit next = work.first_visit;
  wait_for_earlier_kernels();
  for (int index = work.task.first_visit; index < work.task.end_visit; ++index, ring.advance()) {
    ring.wait_until_emptied();
    load_page<F, kWarpgroupLanes>(job.pages.page(next.slot) + work.head_offset, next.positions(),
                                  ring.stage());
    if (thread_index() == kThreads - 1) copy_async(F::visit_of(ring), visits + index);
    arrive_after_copies(ring.filled());
    next = visits[std::min(index + 1, work.task.end_visit - 1)];
  }
}

template <class F>
RC_DEVICE void visit_page(const Attend& job, const ScheduledVisit& visit, const std::byte* stage,
                          const Word (&q)[F::kDim / 16][4], OnlineSoftmax<F>& softmax) {
  const std::uint64_t page = describe_tile<F::kRowChunks>(stage);
  float scores[kPageTiles][4] = {};
  publish_shared_memory();
  multiply_and_wait(scores, [&] {
    RC_UNROLL for (int step = 0; step < F::kDim / 16; ++step) {
      const int offset = step / 4 * kBlockBytes + step % 4 * 2 * kChunkBytes;
      warpgroup_mma<OperandType::kF16, false>(scores, q[step], moved_by(page, offset));
    }
  });
  Word weights[kPageTiles / 2][4];
  const auto score = [&](int tile, int i, int /*position*/) { return scores[tile][i] * job.scale; };
  softmax.weigh(visit, job.fold.window, score, nullptr, weights);
  multiply_and_wait(softmax.values, [&] {
    RC_UNROLL for (int step = 0; step < kPageTiles / 2; ++step) {
      const int offset = (kPageTokens + 16 * step) * F::kRowChunks * kChunkBytes;
      warpgroup_mma<OperandType::kF16, true>(softmax.values, weights[step], moved_by(page, offset));
    }
  });
}

template <class F>
RC_DEVICE void consume(const Attend& job, const BlockTask& work, Ring& ring) {
  constexpr int kTogether = kWarpgroupWarps * kWarpQueries;
  const int first = work.first_query + uniform(warp_index()) * kWarpQueries;
  const RowRange rows(work, first / kTogether * kTogether, kTogether);
  OnlineSoftmax<F> softmax(job, work, first);
  Word q[F::kDim / 16][4];
  load_queries(job, softmax, q);
  for (int left = work.task.end_visit - work.task.first_visit; left > 0; --left, ring.advance()) {
    ring.wait_until_filled();
    const ScheduledVisit visit = *F::visit_of(ring);
    if (rows.sees(visit)) visit_page(job, visit, ring.stage(), q, softmax);
    if (is_elected()) arrive(ring.emptied());
    if (visit.ends_span != 0) softmax.end_span(job, visit, 0);
  }
  softmax.end_task(job);
}

template <class F>
__global__ void __launch_bounds__(kThreads, 1) warpgroup_attention_kernel(const Attend job) {
  Ring ring(kStages, F::kStageBytes);
  ring.start(kWarpgroupLanes, kConsumerWarps);
  if (uniform(warp_index()) < kConsumerWarps) {
    grow_registers<232>();
    for_each_task<kManyQueries>(job, [&](const BlockTask& work) { consume<F>(job, work, ring); });
  } else {
    shrink_registers<40>();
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
