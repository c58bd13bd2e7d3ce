#pragma once

#include <vector>

#include "backend/attention_plan.h"
#include "backend/cuda/attention_schedule.h"
#include "backend/cuda/gpu.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/launch_queue.h"
#include "backend/cuda/step_io.h"
#include "model/spec.h"

namespace reasoning_core::cuda {

// Runs AttentionPlans on the GPU, wave by wave, so that memory does not grow with the context.
class Attention {
 public:
  // This has a plan's schedule, and says where that is in the step's upload.
  struct Uploaded {
    struct Wave {
      std::array<ListHandle<ScheduledTask>, kTaskKinds> tasks;
      ListHandle<ScheduledQuery> to_fold;
    };
    AttentionSchedule schedule;
    ListHandle<ScheduledQuery> queries;
    ListHandle<ScheduledVisit> visits;
    std::vector<Wave> waves;
    int window = kNoWindow;
  };

  // The results of one wave may take `wave_bytes`, unless those of a single row need more.
  Attention(const ModelSpec& spec, KvFormat format, const Gpu& gpu, std::size_t wave_bytes);

  // The schedule cuts the tasks, so a plan need not.
  static constexpr int kTaskRows = 1 << 30;

  void reserve(int rows);
  // The RopeAndKv and RopeLatent kernels write a layer's queries here.
  Half* queries() const { return queries_.data<Half>(); }

  // All shards need the same schedule. So if `like` is set, this takes the one that another shard
  // has made of the same plan.
  void add_to_upload(const AttentionPlan& plan, StepIo& io, Uploaded& uploaded,
                     const Uploaded* like = nullptr);
  void run(const Uploaded& plan, const StepIo& io, Heads heads, const LayerPages& pages,
           const KeyBias& key_bias, const float* sinks, Operands out, LaunchQueue& queue) const;

 private:
  void reserve_results(int results);
  Launch launch_for(Attend job, TaskKind kind, int tasks, bool fixed_grid) const;

  int multiprocessors_;
  bool has_warpgroups_;
  // The schedule and the memory serve every layer, so these two are the largest of any layer. A
  // row's width counts the padded dimensions of all its query heads.
  int most_heads_ = 1;
  std::size_t row_width_ = 1;
  AttentionSchedule::Limits limits_{};
  DeviceMemory queries_, span_values_, span_weights_;
};

}  // namespace reasoning_core::cuda
