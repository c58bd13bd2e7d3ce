#include "schedule/scheduler.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

constexpr std::int64_t kStepsInPriorityLevel = 1024;

}  // namespace

Scheduler::Scheduler(RadixTree& tree, int max_batch, int prefill_chunk)
    : tree_(&tree), max_batch_(max_batch), prefill_chunk_(prefill_chunk), builder_(tree) {}

void Scheduler::add(Sequence* sequence, int priority) {
  sequence->rank = {steps_ - priority * kStepsInPriorityLevel, arrivals_++};
  waiting_.insert(waiting_.end(), sequence);
}

void Scheduler::remove(Sequence* sequence) {
  if (sequence->running) tree_->unpin(sequence->cursor);
  (sequence->running ? running_ : waiting_).erase(sequence);
  sequence->running = false;
}

void Scheduler::schedule() {
  ++steps_;
  while (tree_->pinned() > tree_->pool().capacity()) suspend_last();
  admit();

  builder_.begin();
  caught_up_.clear();
  prefilling_.clear();
  for (Sequence* sequence : running_) {
    const int rows = builder_.rows_needed(*sequence);
    int own_row = 1;  // Decoding is outside the prefill budget.
    if (rows > 1 || !serve(sequence, own_row)) prefilling_.emplace_back(rows, sequence);
  }
  share_prefill_budget();
}

// A page of room for each running sequence keeps a newcomer from being suspended at once.
bool Scheduler::fits(const Sequence& sequence) const {
  const int pages = tree_->pinned() + RadixTree::pages_to_pin(sequence.cursor) + count_of(running_);
  return count_of(running_) < max_batch_ && pages <= tree_->pool().capacity();
}

void Scheduler::admit() {
  while (!waiting_.empty()) {
    Sequence* next = *waiting_.begin();
    if (running_.empty() || fits(*next)) {
      running_.insert(waiting_.extract(waiting_.begin()));
      next->running = true;
      tree_->pin(next->cursor);
    } else if (next->rank < (*running_.rbegin())->rank) {
      suspend_last();
    } else {
      return;
    }
  }
}

// Its pages stay until their slots are needed, and only those are computed again.
void Scheduler::suspend_last() {
  Sequence* last = *running_.rbegin();
  remove(last);
  waiting_.insert(last);
  ++suspensions_;
}

// Half goes to the best ranked, so that it cannot starve, and the rest to the shortest first, so
// that a short prompt does not wait for a long one.
void Scheduler::share_prefill_budget() {
  if (prefilling_.empty()) return;
  int first_share = ceil_div(prefill_chunk_, 2);
  int budget = prefill_chunk_ - first_share;
  if (serve(prefilling_.front().second, first_share)) prefilling_.erase(prefilling_.begin());
  budget += first_share;
  std::ranges::sort(prefilling_, {},
                    [](const auto& entry) { return std::pair(entry.first, entry.second->rank); });
  for (const auto& [rows, sequence] : prefilling_) serve(sequence, budget);
}

bool Scheduler::serve(Sequence* sequence, int& budget) {
  if (!builder_.add(*sequence, budget)) return false;
  caught_up_.push_back(sequence);
  return true;
}

void Scheduler::report(Stats& stats) const {
  stats.tokens_computed = builder_.counts().tokens_computed;
  stats.tokens_recomputed = builder_.counts().tokens_recomputed;
  stats.pages_copied = builder_.counts().pages_copied;
  stats.steps = steps_;
  stats.suspensions = suspensions_;
  stats.runs_running = count_of(running_);
  stats.runs_waiting = count_of(waiting_);
}

}  // namespace reasoning_core
