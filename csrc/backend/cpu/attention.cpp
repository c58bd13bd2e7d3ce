#include "backend/cpu/attention.h"

#include <algorithm>

namespace reasoning_core::cpu {
namespace {

constexpr int kTaskQueries = 192;
constexpr std::size_t kWaveBytes = std::size_t{2} << 20;
// With fewer items of work than this for each thread, the threads wait for each other.
constexpr int kItemsForThread = 4;
constexpr int kFoldRows = 16;
// With fewer states than this, a fold takes less time than sharing it out.
constexpr int kParallelFoldStates = 256;

}  // namespace

Attention::Attention(const Kernels& kernels, const KvPages& pages, ThreadPool& pool)
    : kernels_(&kernels), pages_(&pages), pool_(&pool) {
  int largest_group = 1;
  int widest_row = 0;
  for (int layer = 0; layer < pages.layout().layers(); ++layer) {
    const HeadShape& shape = pages.shape(layer);
    largest_group = std::max(largest_group, shape.group);
    widest_row = std::max(widest_row, shape.group * shape.head_dim);
  }
  task_rows_ = ceil_div(kTaskQueries, largest_group);
  scratch_.reserve(pool.threads(), task_rows_ * widest_row);
  widened_.reserve(pool.threads(), kMaxHeadDim * kPageTokens);
}

void Attention::choose_layer(int layer) {
  layer_ = layer;
  shape_ = pages_->shape(layer);
  kv_heads_ = shape_.kv_heads;
  state_size_ = shape_.padded_dim + kStateExtra;
  row_size_ = state_size_ * shape_.group;
  const std::size_t row_bytes = sizeof(float) * row_size_ * kv_heads_;
  const int tasks_for_all_threads = ceil_div(kItemsForThread * pool_->threads(), kv_heads_);
  wave_rows_ =
      std::max(static_cast<int>(kWaveBytes / row_bytes), task_rows_ * tasks_for_all_threads);
  partials_.grow_to(wave_rows_ * row_bytes);
}

float* Attention::partial(int task, int bundle) const {
  return partials_.data<float>() +
         (bundle * wave_rows_ + wave_starts_[task]) * bundle_heads_ * row_size_;
}

float* Attention::total(int kv_head, int query) const {
  return totals_.data<float>() + (query * kv_heads_ + kv_head) * row_size_;
}

void Attention::run(int layer, const AttentionPlan& plan, const Buffer& qkv, Buffer& out,
                    const Extras& extras) {
  choose_layer(layer);
  extras_ = extras;
  const int rows = count_of(plan.queries);
  totals_.grow_to(sizeof(float) * row_size_ * rows * kv_heads_);
  for (Tasks remaining = plan.tasks; !remaining.empty();) {
    plan_wave(remaining);
    remaining = remaining.subspan(wave_.size());
    pool_->run(count_of(wave_) * bundles(),
               [&](int item, int thread) { compute(plan, qkv, item, thread); });

    const auto fold_rows = [&](int item, int /*thread*/) {
      const int bundle = item % bundles();
      const int begin = item / bundles() * kFoldRows;
      const int end = std::min(rows, begin + kFoldRows);
      for (int task = 0; task < count_of(wave_); ++task) fold(plan, task, bundle, begin, end);
      if (remaining.empty()) finish(plan, bundle, begin, end, out);
    };
    const int states = wave_starts_.back() * kv_heads_ * shape_.group;
    pool_->run_if(states >= kParallelFoldStates, ceil_div(rows, kFoldRows) * bundles(), fold_rows);
  }
}

void Attention::plan_wave(Tasks remaining) {
  wave_starts_.assign(1, 0);
  int most_rows = 0;
  for (const AttentionPlan::Task& task : remaining) {
    const int end = wave_starts_.back() + task.end - task.begin;
    if (end > wave_rows_) break;
    wave_starts_.push_back(end);
    most_rows = std::max(most_rows, task.end - task.begin);
  }
  wave_ = remaining.first(wave_starts_.size() - 1);

  // With few queries the wait is for memory, which serves a page's heads faster in one run.
  const auto suits = [&](int heads) {
    return kv_heads_ % heads == 0 && heads * most_rows <= task_rows_ / 4 &&
           count_of(wave_) * (kv_heads_ / heads) >= kItemsForThread * pool_->threads();
  };
  bundle_heads_ = kv_heads_;
  while (bundle_heads_ > 1 && !suits(bundle_heads_)) --bundle_heads_;
}

void Attention::compute(const AttentionPlan& plan, const Buffer& qkv, int item, int thread) {
  const int tasks = count_of(wave_);
  const int task = item % tasks;
  const int bundle = item / tasks;
  const int next = std::min(item + 1, tasks * bundles() - 1);
  const Slot* slots =
      plan.view.in_recent ? &extras_.part_slots[pages_->layout()[layer_].recent_slot] : nullptr;
  Slot next_slot = plan.visits[wave_[next % tasks].first_visit].slot;
  if (slots) next_slot = slots[next_slot];
  KeyBias key_bias = extras_.key_bias;
  if (key_bias.values) key_bias.values += bundle * bundle_heads_ * shape_.head_dim;
  kernels_->attend({.shape = shape_,
                    .task = &wave_[task],
                    .visits = plan.visits.data(),
                    .queries = plan.queries.data(),
                    .q = qkv.row(0) + bundle * bundle_heads_ * shape_.group * shape_.head_dim,
                    .q_stride = qkv.stride(),
                    .kv = pages_->head(0, layer_, bundle * bundle_heads_),
                    .page_bytes = pages_->page_bytes(),
                    .slots = slots,
                    .window = plan.view.window,
                    .kv_after = pages_->head(next_slot, layer_, next / tasks * bundle_heads_),
                    .states = partial(task, bundle),
                    .scratch = scratch_.row(thread),
                    .widened = widened_.row(thread),
                    .key_bias = key_bias,
                    .kv_heads = bundle_heads_});
}

// Folds the states of those of the task's queries that are in [begin, end).
void Attention::fold(const AttentionPlan& plan, int task, int bundle, int begin, int end) {
  const float* states = partial(task, bundle);
  const AttentionPlan::Task& range = wave_[task];
  for (int head = 0; head < bundle_heads_; ++head) {
    for (int query = std::max(begin, range.begin); query < std::min(end, range.end); ++query) {
      const float* from =
          states + (head * (range.end - range.begin) + query - range.begin) * row_size_;
      float* to = total(bundle * bundle_heads_ + head, query);
      const int first_span = first_span_of(plan.queries[query].position, plan.view.window);
      if (range.span < first_span) continue;
      if (range.span == first_span) {
        std::copy_n(from, row_size_, to);
        continue;
      }
      for (std::ptrdiff_t at = 0; at < row_size_; at += state_size_) {
        kernels_->fold_state(shape_, from + at, to + at);
      }
    }
  }
}

void Attention::finish(const AttentionPlan& plan, int bundle, int begin, int end,
                       Buffer& out) const {
  const int heads = bundle_heads_ * shape_.group;
  for (int query = begin; query < end; ++query) {
    const float* totals = total(bundle * bundle_heads_, query);
    float* outputs = out.row(plan.queries[query].row) + bundle * heads * shape_.value_dim;
    for (int head = 0; head < heads; ++head) {
      const float sink = extras_.sinks.empty() ? -std::numeric_limits<float>::infinity()
                                               : extras_.sinks[bundle * heads + head];
      kernels_->finish_state(shape_, totals + head * state_size_, sink,
                             outputs + head * shape_.value_dim);
    }
  }
}

}  // namespace reasoning_core::cpu
