#include "backend/cuda/attention.h"

#include <algorithm>
#include <numeric>

#include "backend/cuda/kv_pages.h"

namespace reasoning_core::cuda {

Attention::Attention(const ModelSpec& spec, std::size_t wave_bytes) {
  for (const AttentionSpec* layer : spec.attentions()) {
    most_heads_ = std::max(most_heads_, layer->heads);
    largest_group_ = std::max(largest_group_, layer->group_size());
    row_width_ = std::max<std::size_t>(row_width_, layer->heads * padded_query_dim(*layer));
  }
  wave_rows_ = static_cast<int>(wave_bytes / (sizeof(Half) * row_width_));
}

TaskLimits Attention::task_limits() const {
  return {.rows = std::max(1, kTileQueries / largest_group_), .visits = kTaskVisits};
}

void Attention::reserve(int rows) {
  wave_rows_ = std::max(wave_rows_, rows);
  queries_.grow_to(sizeof(Half) * rows * row_width_);
  span_values_.grow_to(sizeof(Half) * wave_rows_ * row_width_);
  span_weights_.grow_to(sizeof(SpanWeight) * wave_rows_ * most_heads_);
  fold_states_.grow_to(sizeof(FoldState) * rows * (row_width_ / 4));
}

void Attention::add_to_upload(const AttentionPlan& plan, StepIo& io, Uploaded& uploaded) {
  std::vector<int>& starts = uploaded.span_starts;
  starts.assign(1, 0);
  for (const AttentionPlan::Task& task : plan.tasks) {
    starts.resize(std::max(count_of(starts), task.span + 2));
    ++starts[task.span + 1];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  next_in_span_ = starts;
  by_span_.resize(plan.tasks.size());
  for (const AttentionPlan::Task& task : plan.tasks) by_span_[next_in_span_[task.span]++] = task;

  uploaded.rows = count_of(plan.queries);
  uploaded.window = plan.view.window;
  uploaded.queries = io.add(plan.queries);
  uploaded.tasks = io.add(by_span_);
  uploaded.visits = io.add(plan.visits);
}

void Attention::run(const Uploaded& plan, const StepIo& io, Heads heads, const LayerPages& pages,
                    const KeyBias& key_bias, const float* sinks, Rows<Half> out,
                    LaunchQueue& queue) const {
  const auto* queries = io.uploaded<AttentionPlan::Query>(plan.queries);
  const int spans = count_of(plan.span_starts) - 1;
  const int spans_in_wave = wave_rows_ / plan.rows;
  int end = 0;
  for (int first = 0; first < spans; first = end) {
    // No query's window reaches a span that has no task.
    while (plan.span_starts[first + 1] == plan.span_starts[first]) ++first;
    end = std::min(spans, first + spans_in_wave);
    const Wave wave{span_values_.data<Half>(), span_weights_.data<SpanWeight>(), first,
                    end - first};
    const Attend job{
        .pages = pages,
        .tasks = io.uploaded<AttentionPlan::Task>(plan.tasks) + plan.span_starts[first],
        .visits = io.uploaded<AttentionPlan::Visit>(plan.visits),
        .queries = queries,
        .q = queries_.data<Half>(),
        .key_bias = key_bias,
        .wave = wave,
        .heads = heads,
        .task_count = plan.span_starts[end] - plan.span_starts[first],
        .window = plan.window};
    queue.add(pages.padded_dim > kLargestNarrowHead ? wide_launch_of(job) : launch_of(job));
    queue.add(launch_of(FoldSpans{.queries = queries,
                                  .wave = wave,
                                  .states = fold_states_.data<FoldState>(),
                                  .out = out,
                                  .heads = heads,
                                  .padded_dim = pages.padded_dim,
                                  .query_count = plan.rows,
                                  .window = plan.window,
                                  .sinks = sinks}));
  }
}

}  // namespace reasoning_core::cuda
