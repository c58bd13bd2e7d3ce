#pragma once

#include <span>
#include <vector>

#include "backend/attention_plan.h"
#include "backend/cpu/buffer.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/kv_pages.h"
#include "base/thread_pool.h"

namespace reasoning_core::cpu {

// Runs an AttentionPlan on the threads, for one layer at a time.
//
// A task gives each of its queries a partial softmax state. Tasks go in waves, and each wave's
// states are folded into the queries' totals before the next starts, so that memory does not grow
// with the context.
class Attention {
 public:
  Attention(const Kernels& kernels, const KvPages& pages, ThreadPool& pool);

  // One plan serves all the layers, so this is the most rows that a task may have in any of them.
  int task_rows() const { return task_rows_; }
  // What only some layers have.
  struct Extras {
    KeyBias key_bias{};
    std::span<const float> sinks{};
    // A layer with a window needs Step::part_slots.
    std::span<const Slot> part_slots{};
  };
  void run(int layer, const AttentionPlan& plan, const Buffer& qkv, Buffer& out,
           const Extras& extras);

 private:
  using Tasks = std::span<const AttentionPlan::Task>;

  void choose_layer(int layer);
  void plan_wave(Tasks remaining);
  void compute(const AttentionPlan& plan, const Buffer& qkv, int item, int thread);
  void fold(const AttentionPlan& plan, int task, int bundle, int begin, int end);
  void finish(const AttentionPlan& plan, int bundle, int begin, int end, Buffer& out) const;
  int bundles() const { return kv_heads_ / bundle_heads_; }
  float* partial(int task, int bundle) const;
  float* total(int kv_head, int query) const;

  const Kernels* kernels_;
  const KvPages* pages_;
  ThreadPool* pool_;
  int task_rows_;

  // These describe the layer that is running.
  int layer_ = 0;
  HeadShape shape_{};
  Extras extras_;
  int kv_heads_ = 0;
  // One query's state has state_size_ floats, and one row has row_size_ for each KV head.
  std::ptrdiff_t state_size_ = 0;
  std::ptrdiff_t row_size_ = 0;
  // The tasks of a wave have at most this many rows together.
  int wave_rows_ = 0;

  Tasks wave_;
  // A bundle is this many KV heads, which a thread takes through a task at once.
  int bundle_heads_ = 1;
  // This has the row of partials_ at which each of the wave's tasks starts, and then their end.
  std::vector<int> wave_starts_;
  Mapping partials_;  // [bundle][wave_rows_][bundle_heads_][row_size_]
  Mapping totals_;    // [plan's query][kv head][row_size_]
  Buffer scratch_;    // [thread]
  Buffer widened_;    // [thread]
};

}  // namespace reasoning_core::cpu
