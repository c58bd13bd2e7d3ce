#include "backend/cpu/attention.h"

#include <algorithm>

namespace reasoning_core::cpu {
namespace {

constexpr int kTaskQueries = 192;
constexpr std::size_t kWaveBytes = std::size_t{2} << 20;
constexpr int kItemsForThread = 4;  // With fewer, threads wait for each other.
constexpr int kFoldRows = 16;
// With fewer states than this, a fold takes less time than sharing it out.
constexpr int kParallelFoldStates = 256;

}  // namespace

Attention::Attention(const Kernels& kernels, const KvPages& pages, ThreadPool& pool)
    : kernels_(&kernels),
      pages_(&pages),
      pool_(&pool),
      task_rows_(ceil_div(kTaskQueries, pages.shape().group)),
      state_size_(pages.shape().padded_dim + kStateExtra),
      row_size_(state_size_ * pages.shape().group) {
  const std::size_t row_bytes = sizeof(float) * row_size_ * pages.kv_heads();
  const int tasks_for_all_threads = ceil_div(kItemsForThread * pool.threads(), pages.kv_heads());
  wave_rows_ =
      std::max(static_cast<int>(kWaveBytes / row_bytes), task_rows_ * tasks_for_all_threads);
  partials_ = Mapping(wave_rows_ * row_bytes);
  const HeadShape& shape = pages.shape();
  scratch_.reserve(pool.threads(), task_rows_ * shape.group * shape.head_dim);
}

float* Attention::partial(int task, int bundle) const {
  return partials_.data<float>() +
         (bundle * wave_rows_ + wave_starts_[task]) * bundle_heads_ * row_size_;
}

float* Attention::total(int kv_head, int query) const {
  return totals_.data<float>() + (query * pages_->kv_heads() + kv_head) * row_size_;
}

void Attention::run(int layer, const AttentionPlan& plan, const Buffer& qkv, Buffer& out) {
  const int rows = count_of(plan.queries);
  totals_.grow_to(sizeof(float) * row_size_ * rows * pages_->kv_heads());
  for (Tasks remaining = plan.tasks; !remaining.empty();) {
    plan_wave(remaining);
    remaining = remaining.subspan(wave_.size());
    pool_->run(count_of(wave_) * bundles(),
               [&](int item, int thread) { compute(layer, plan, qkv, item, thread); });

    const auto fold_rows = [&](int item, int /*thread*/) {
      const int bundle = item % bundles();
      const int begin = item / bundles() * kFoldRows;
      const int end = std::min(rows, begin + kFoldRows);
      for (int task = 0; task < count_of(wave_); ++task) fold(task, bundle, begin, end);
      if (remaining.empty()) finish(plan, bundle, begin, end, out);
    };
    const int states = wave_starts_.back() * pages_->kv_heads() * pages_->shape().group;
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
    return pages_->kv_heads() % heads == 0 && heads * most_rows <= task_rows_ / 4 &&
           count_of(wave_) * (pages_->kv_heads() / heads) >= kItemsForThread * pool_->threads();
  };
  bundle_heads_ = pages_->kv_heads();
  while (bundle_heads_ > 1 && !suits(bundle_heads_)) --bundle_heads_;
}

void Attention::compute(int layer, const AttentionPlan& plan, const Buffer& qkv, int item,
                        int thread) {
  const HeadShape& shape = pages_->shape();
  const int tasks = count_of(wave_);
  const int task = item % tasks;
  const int bundle = item / tasks;
  const int next = std::min(item + 1, tasks * bundles() - 1);
  const Slot next_slot = plan.visits[wave_[next % tasks].first_visit].slot;
  kernels_->attend({.shape = shape,
                    .task = &wave_[task],
                    .visits = plan.visits.data(),
                    .queries = plan.queries.data(),
                    .q = qkv.row(0) + bundle * bundle_heads_ * shape.group * shape.head_dim,
                    .q_stride = qkv.stride(),
                    .kv = pages_->head(0, layer, bundle * bundle_heads_),
                    .page_bytes = pages_->page_bytes(),
                    .kv_after = pages_->head(next_slot, layer, next / tasks * bundle_heads_),
                    .states = partial(task, bundle),
                    .scratch = scratch_.row(thread),
                    .kv_heads = bundle_heads_});
}

// Of the task's queries, those in [begin, end).
void Attention::fold(int task, int bundle, int begin, int end) {
  const float* states = partial(task, bundle);
  const AttentionPlan::Task& range = wave_[task];
  for (int head = 0; head < bundle_heads_; ++head) {
    for (int query = std::max(begin, range.begin); query < std::min(end, range.end); ++query) {
      const float* from =
          states + (head * (range.end - range.begin) + query - range.begin) * row_size_;
      float* to = total(bundle * bundle_heads_ + head, query);
      if (range.span == 0) {
        std::copy_n(from, row_size_, to);
        continue;
      }
      for (std::ptrdiff_t at = 0; at < row_size_; at += state_size_) {
        kernels_->fold_state(pages_->shape(), from + at, to + at);
      }
    }
  }
}

void Attention::finish(const AttentionPlan& plan, int bundle, int begin, int end,
                       Buffer& out) const {
  const HeadShape& shape = pages_->shape();
  const int heads = bundle_heads_ * shape.group;
  for (int query = begin; query < end; ++query) {
    const float* totals = total(bundle * bundle_heads_, query);
    float* outputs = out.row(plan.queries[query].row) + bundle * heads * shape.head_dim;
    for (int head = 0; head < heads; ++head) {
      kernels_->finish_state(shape, totals + head * state_size_, outputs + head * shape.head_dim);
    }
  }
}

}  // namespace reasoning_core::cpu
