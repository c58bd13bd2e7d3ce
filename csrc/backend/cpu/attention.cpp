#include "backend/cpu/attention.h"

#include <algorithm>

namespace reasoning_core::cpu {
namespace {

constexpr int kTaskQueries = 192;
constexpr std::size_t kWaveBytes = std::size_t{2} << 20;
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
  const int tasks_for_all_threads = ceil_div(4 * pool.threads(), pages.kv_heads());
  wave_rows_ =
      std::max(static_cast<int>(kWaveBytes / row_bytes), task_rows_ * tasks_for_all_threads);
  partials_ = Mapping(wave_rows_ * row_bytes);
  const HeadShape& shape = pages.shape();
  scratch_.reserve(pool.threads(), task_rows_ * shape.group * shape.head_dim);
}

float* Attention::partial(int kv_head, int wave_row) const {
  return partials_.data<float>() + (kv_head * wave_rows_ + wave_row) * row_size_;
}

float* Attention::total(int kv_head, int query) const {
  return totals_.data<float>() + (query * pages_->kv_heads() + kv_head) * row_size_;
}

void Attention::run(int layer, const AttentionPlan& plan, const Buffer& qkv, Buffer& out) {
  const int rows = count_of(plan.queries);
  const int kv_heads = pages_->kv_heads();
  totals_.grow_to(sizeof(float) * row_size_ * rows * kv_heads);
  for (Tasks remaining = plan.tasks; !remaining.empty();) {
    const Tasks wave = plan_wave(remaining);
    remaining = remaining.subspan(wave.size());
    compute_wave(layer, plan, wave, qkv);

    const auto fold = [&](int task, int /*thread*/) {
      const int begin = task / kv_heads * kFoldRows;
      const int end = std::min(rows, begin + kFoldRows);
      fold_wave(wave, task % kv_heads, begin, end);
      if (remaining.empty()) finish(plan, task % kv_heads, begin, end, out);
    };
    const int states = wave_starts_.back() * kv_heads * pages_->shape().group;
    pool_->run_if(states >= kParallelFoldStates, ceil_div(rows, kFoldRows) * kv_heads, fold);
  }
}

Attention::Tasks Attention::plan_wave(Tasks remaining) {
  wave_starts_.assign(1, 0);
  for (const AttentionPlan::Task& task : remaining) {
    const int end = wave_starts_.back() + task.end - task.begin;
    if (end > wave_rows_) break;
    wave_starts_.push_back(end);
  }
  return remaining.first(wave_starts_.size() - 1);
}

void Attention::compute_wave(int layer, const AttentionPlan& plan, Tasks wave, const Buffer& qkv) {
  const HeadShape& shape = pages_->shape();
  const int tasks = count_of(wave);
  const int items = tasks * pages_->kv_heads();
  pool_->run(items, [&](int item, int thread) {
    const int kv_head = item / tasks;
    const int next = std::min(item + 1, items - 1);
    const Slot next_slot = plan.visits[wave[next % tasks].first_visit].slot;
    kernels_->attend({.shape = shape,
                      .task = &wave[item % tasks],
                      .visits = plan.visits.data(),
                      .queries = plan.queries.data(),
                      .q = qkv.row(0) + kv_head * shape.group * shape.head_dim,
                      .q_stride = qkv.stride(),
                      .kv = pages_->head(0, layer, kv_head),
                      .page_bytes = pages_->page_bytes(),
                      .kv_after = pages_->head(next_slot, layer, next / tasks),
                      .states = partial(kv_head, wave_starts_[item % tasks]),
                      .scratch = scratch_.row(thread)});
  });
}

void Attention::fold_wave(Tasks wave, int kv_head, int begin, int end) {
  for (int index = 0; index < count_of(wave); ++index) {
    const AttentionPlan::Task& task = wave[index];
    for (int query = std::max(begin, task.begin); query < std::min(end, task.end); ++query) {
      const float* from = partial(kv_head, wave_starts_[index] + query - task.begin);
      float* to = total(kv_head, query);
      if (task.span == 0) {
        std::copy_n(from, row_size_, to);
        continue;
      }
      for (std::ptrdiff_t at = 0; at < row_size_; at += state_size_) {
        kernels_->fold_state(pages_->shape(), from + at, to + at);
      }
    }
  }
}

void Attention::finish(const AttentionPlan& plan, int kv_head, int begin, int end,
                       Buffer& out) const {
  const HeadShape& shape = pages_->shape();
  for (int query = begin; query < end; ++query) {
    float* heads = out.row(plan.queries[query].row) + kv_head * shape.group * shape.head_dim;
    for (int head = 0; head < shape.group; ++head) {
      kernels_->finish_state(shape, total(kv_head, query) + head * state_size_,
                             heads + head * shape.head_dim);
    }
  }
}

}  // namespace reasoning_core::cpu
