#pragma once

#include <vector>

#include "backend/attention_plan.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/launch_queue.h"
#include "backend/cuda/step_io.h"
#include "model/spec.h"

namespace reasoning_core::cuda {

// Runs AttentionPlans on the GPU. Spans go in waves, each folded before the next starts, so that
// memory does not grow with the context.
class Attention {
 public:
  // A plan as a step uploads it, with its tasks in the order of their spans.
  struct Uploaded {
    WordRange queries, tasks, visits;
    int rows = 0;
    std::vector<int> span_starts;  // [span], and one more: its first task.
  };

  // `wave_bytes` is what the spans of one wave may take, unless one span needs more.
  Attention(const ModelSpec& spec, std::size_t wave_bytes);

  TaskLimits task_limits() const;
  void reserve(int rows);
  // Where RopeAndKv puts them.
  Half* queries() const { return queries_.data<Half>(); }

  void add_to_upload(const AttentionPlan& plan, StepIo& io, Uploaded& uploaded);
  void run(const Uploaded& plan, const StepIo& io, const LayerPages& pages, Rows<Half> out,
           LaunchQueue& queue) const;

 private:
  Heads heads_;
  int padded_dim_;
  std::size_t row_bytes_;  // Of one row's heads, in f16.
  int wave_rows_;          // Rows times spans.
  std::vector<AttentionPlan::Task> by_span_;
  std::vector<int> next_in_span_;
  DeviceMemory queries_, span_values_, span_weights_, fold_states_;
};

}  // namespace reasoning_core::cuda
