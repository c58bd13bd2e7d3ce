#pragma once

#include <span>
#include <vector>

#include "backend/attention_plan.h"
#include "backend/cpu/buffer.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/kv_pages.h"
#include "base/thread_pool.h"

namespace reasoning_core::cpu {

// Runs an AttentionPlan on the threads. Tasks go in waves, each folded into the queries' totals
// before the next starts, so that memory does not grow with the context.
class Attention {
 public:
  Attention(const Kernels& kernels, const KvPages& pages, ThreadPool& pool);

  int task_rows() const { return task_rows_; }
  void run(int layer, const AttentionPlan& plan, const Buffer& qkv, Buffer& out);

 private:
  using Tasks = std::span<const AttentionPlan::Task>;

  void plan_wave(Tasks remaining);
  void compute(int layer, const AttentionPlan& plan, const Buffer& qkv, int item, int thread);
  void fold(int task, int bundle, int begin, int end);
  void finish(const AttentionPlan& plan, int bundle, int begin, int end, Buffer& out) const;
  int bundles() const { return pages_->kv_heads() / bundle_heads_; }
  float* partial(int task, int bundle) const;
  float* total(int kv_head, int query) const;

  const Kernels* kernels_;
  const KvPages* pages_;
  ThreadPool* pool_;
  int task_rows_;
  std::ptrdiff_t state_size_;  // In floats, for one query.
  std::ptrdiff_t row_size_;    // In floats, for one row's group of queries.
  int wave_rows_;

  Tasks wave_;
  int bundle_heads_ = 1;          // A thread takes a task for this many KV heads at once.
  std::vector<int> wave_starts_;  // [task in the wave]: its first row in partials_.
  Mapping partials_;              // [bundle][wave_rows_][bundle_heads_][row_size_]
  Mapping totals_;                // [plan's query][kv head][row_size_]
  Buffer scratch_;                // [thread]
};

}  // namespace reasoning_core::cpu
