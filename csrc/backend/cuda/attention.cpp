#include "backend/cuda/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "backend/cuda/kv_pages.h"
#include "backend/key_smoothing.h"

namespace reasoning_core::cuda {
namespace {

bool is_wide(int padded) { return padded > kLargestNarrowHead; }

// Returns how many blocks share one task's queries for one KV head.
int parts_of_task(const Heads& heads, int padded, TaskKind kind) {
  if (is_wide(padded)) return ceil_div(std::max(heads.group(), kFewQueries), kWideQueries);
  return ceil_div(heads.group(), kind == TaskKind::kFew ? kFewQueries : kManyQueries);
}

int blocks_on_multiprocessor(int padded, TaskKind kind) {
  return kind == TaskKind::kFew && !is_wide(padded) ? kFewQueryBlocks : 1;
}

}  // namespace

Attention::Attention(const ModelSpec& spec, KvFormat format, const Gpu& gpu, std::size_t wave_bytes)
    : multiprocessors_(gpu.multiprocessors), has_warpgroups_(gpu.is_hopper()) {
  limits_.rows.fill(kManyQueries);
  limits_.at_once.fill(kFewQueryBlocks * multiprocessors_);
  for (const AttentionSpec* layer : spec.attentions()) {
    const int padded = padded_dim(*layer);
    most_heads_ = std::max(most_heads_, layer->heads);
    row_width_ = std::max<std::size_t>(row_width_, layer->heads * padded_query_dim(*layer));
    for (const TaskKind kind : {TaskKind::kFew, TaskKind::kMany}) {
      const int queries = kind == TaskKind::kFew ? kFewQueries : kManyQueries;
      const int blocks = layer->kv_heads * parts_of_task(heads_of(*layer), padded, kind);
      int& rows = limits_.rows[index_of(kind)];
      int& at_once = limits_.at_once[index_of(kind)];
      rows = std::clamp(queries / layer->group_size(), 1, rows);
      at_once = std::clamp(multiprocessors_ * blocks_on_multiprocessor(padded, kind) / blocks, 1,
                           at_once);
    }
  }
  // Folding inside the attention kernel takes registers, and a layer with wide heads or a key bias
  // has none to spare. All layers share one schedule, so one such layer turns folding off for all.
  const auto is_full = [=](const AttentionSpec* layer) {
    return is_wide(padded_dim(*layer)) || subtracts_key_bias(*layer, format);
  };
  limits_.folds = std::ranges::none_of(spec.attentions(), is_full);
  if (!limits_.folds) limits_.rows.fill(limits_.rows.front());
  limits_.results = static_cast<int>(wave_bytes / (sizeof(Half) * row_width_));
}

void Attention::reserve(int rows) {
  limits_.results = std::max(limits_.results, rows);
  queries_.grow_to(sizeof(Half) * rows * row_width_);
  reserve_results(limits_.results);
}

void Attention::reserve_results(int results) {
  span_values_.grow_to(sizeof(Half) * results * row_width_);
  span_weights_.grow_to(sizeof(SpanWeight) * results * most_heads_);
}

void Attention::add_to_upload(const AttentionPlan& plan, StepIo& io, Uploaded& uploaded,
                              const Uploaded* like) {
  if (!like) uploaded.schedule.build(plan, limits_);
  const AttentionSchedule& schedule = (like ? *like : uploaded).schedule;
  uploaded.window = plan.view.window;
  uploaded.queries = io.add_list(schedule.queries);
  uploaded.visits = io.add_list(schedule.visits);
  uploaded.waves.clear();
  for (const AttentionSchedule::Wave& wave : schedule.waves) {
    reserve_results(wave.results);
    uploaded.waves.push_back(
        {{io.add_list(wave.tasks[0]), io.add_list(wave.tasks[1])}, io.add_list(wave.to_fold)});
  }
}

void Attention::run(const Uploaded& plan, const StepIo& io, Heads heads, const LayerPages& pages,
                    const KeyBias& key_bias, const float* sinks, Operands out,
                    LaunchQueue& queue) const {
  // The queries of latent attention have their scale already.
  const float root = pages.is_latent != 0 ? 1 : std::sqrt(static_cast<float>(heads.dim));
  Attend job{.pages = pages,
             .visits = io.list(plan.visits),
             .q = queries_.data<Half>(),
             .key_bias = key_bias,
             .fold = {.queries = io.list(plan.queries),
                      .results = {span_values_.data<Half>(), span_weights_.data<SpanWeight>()},
                      .out = out,
                      .sinks = sinks,
                      .heads = heads,
                      .padded_dim = pages.padded_dim,
                      .window = plan.window},
             .scale = std::numbers::log2e_v<float> / root};
  for (const Uploaded::Wave& wave : plan.waves) {
    for (const TaskKind kind : {TaskKind::kMany, TaskKind::kFew}) {
      const ListHandle<ScheduledTask> tasks = wave.tasks[index_of(kind)];
      job.tasks = io.list(tasks);
      if (tasks.size > 0) queue.add(launch_for(job, kind, tasks.size, queue.fills_graph()));
    }
    if (wave.to_fold.size == 0) continue;
    FoldSpans fold = job.fold;
    fold.queries = io.list(wave.to_fold);
    fold.query_count = queue.cover(queue.fills_graph() ? plan.queries.size : wave.to_fold.size);
    queue.add(launch_of(fold));
  }
}

// In a graph, the grid is what the GPU can run at once, so that it need not follow the tasks.
Launch Attention::launch_for(Attend job, TaskKind kind, int tasks, bool fixed_grid) const {
  const int padded = job.pages.padded_dim;
  job.kind = kind;
  job.parts = parts_of_task(job.fold.heads, padded, kind);
  job.blocks = fixed_grid ? multiprocessors_ * blocks_on_multiprocessor(padded, kind)
                          : tasks * job.fold.heads.kv * job.parts;
  if (is_wide(padded)) return wide_launch_of(job);
  if (has_warpgroups_ && kind == TaskKind::kMany && job.pages.format == KvFormat::kF16)
    return warpgroup_launch_of(job);
  return launch_of(job);
}

}  // namespace reasoning_core::cuda
