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
  // This says where a plan is in the step's upload. Its tasks are in the order of their spans.
  struct Uploaded {
    WordRange queries, tasks, visits;
    int rows = 0;
    int window = kNoWindow;
    // This has the first task of each span, and then the number of tasks.
    std::vector<int> span_starts;
  };

  // The spans of one wave may take `wave_bytes`, unless a single span needs more.
  Attention(const ModelSpec& spec, std::size_t wave_bytes);

  TaskLimits task_limits() const;
  void reserve(int rows);
  // The RopeAndKv and RopeLatent kernels write a layer's queries here.
  Half* queries() const { return queries_.data<Half>(); }

  void add_to_upload(const AttentionPlan& plan, StepIo& io, Uploaded& uploaded);
  void run(const Uploaded& plan, const StepIo& io, Heads heads, const LayerPages& pages,
           const KeyBias& key_bias, const float* sinks, Rows<Half> out, LaunchQueue& queue) const;

 private:
  // The plan and the memory serve every layer, so these three are the largest of any layer. A
  // row's width counts the padded dimensions of all its query heads.
  int most_heads_ = 1;
  int largest_group_ = 1;
  std::size_t row_width_ = 1;
  // A wave's rows times its spans may not exceed this.
  int wave_rows_;
  std::vector<AttentionPlan::Task> by_span_;
  std::vector<int> next_in_span_;
  DeviceMemory queries_, span_values_, span_weights_, fold_states_;
};

}  // namespace reasoning_core::cuda
