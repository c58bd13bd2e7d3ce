// How a block of any attention kernel goes through its tasks, and through a task's pages.
#pragma once

#include "backend/cuda/kernels/common.h"

namespace reasoning_core::cuda {

// This is what one block does of one task. A task's queries are numbered row by row, and head by
// head within a row.
struct BlockTask {
  ScheduledTask task;
  int kv_head;
  // The KV head's share starts at this byte of the layer's.
  int head_offset;
  int first_query;
  // This is the number of query heads for each KV head.
  int group;
  ScheduledVisit first_visit;

  RC_DEVICE bool has_query(int query) const { return task.begin + query / group < task.end; }
};

// These are the rows, counted within a task, that some consecutive queries belong to.
class RowRange {
 public:
  RC_DEVICE RowRange(const BlockTask& work, int first_query, int queries)
      : first_(first_query / work.group), last_((first_query + queries - 1) / work.group) {}

  RC_DEVICE bool sees(const ScheduledVisit& visit) const {
    return first_ < visit.end() && last_ >= visit.begin();
  }

 private:
  int first_, last_;
};

// Calls body(work) for each of this block's tasks. The body must wait for the earlier kernels.
template <int kBlockQueries, class Body>
RC_DEVICE void for_each_task(const Attend& job, const Body& body) {
  let_next_kernel_start();
  const Heads& heads = job.fold.heads;
  for (int index = block_index(); index < job.tasks.size() * heads.kv * job.parts;
       index += job.blocks) {
    const ScheduledTask task = job.tasks[index / job.parts / heads.kv];
    const int kv_head = index / job.parts % heads.kv;
    const BlockTask work{task,
                         kv_head,
                         job.pages.offset_of(kv_head),
                         index % job.parts * kBlockQueries,
                         heads.group(),
                         job.visits[task.first_visit]};
    if (work.has_query(work.first_query)) body(work);
  }
  wait_for_earlier_kernels();
}

// Runs P's pipeline over the task's pages, each of which takes P::kStagesInPage stages. It calls
// load(visit, part, stage) and later use(visit, part, stage). The P::kStages stages are at the
// start of shared memory, and a visit for each of them follows.
template <class P, class Load, class Use>
RC_DEVICE void for_each_page(const Attend& job, const BlockTask& work, const Load& load,
                             const Use& use) {
  const auto stage_at = [](int stage) { return shared_memory() + stage * P::kStageBytes; };
  auto* staged_visits = reinterpret_cast<ScheduledVisit*>(stage_at(P::kStages));
  const ScheduledVisit* visits = job.visits.data() + work.task.first_visit;
  const int count = work.task.end_visit - work.task.first_visit;
  // Each visit is read one turn before it is needed, so that no warp waits for it.
  ScheduledVisit next = work.first_visit;
  pipeline<P::kStages>(
      count * P::kStagesInPage,
      [&](int item, int stage) {
        if (thread_index() == 0) staged_visits[stage] = next;
        load(next, item % P::kStagesInPage, stage_at(stage));
        next = visits[std::min((item + 1) / P::kStagesInPage, count - 1)];
      },
      [&](int item, int stage) {
        use(ScheduledVisit(staged_visits[stage]), item % P::kStagesInPage, stage_at(stage));
      });
  // The next task will load into the same stages.
  sync_block();
}

template <class P>
constexpr int kPipelineBytes = P::kStages * (P::kStageBytes + int{sizeof(ScheduledVisit)});

}  // namespace reasoning_core::cuda
