#include "schedule/scheduler.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

// A forecast that refused changes little from step to step, unless a sequence ends.
constexpr int kStepsBetweenForecasts = 16;

}  // namespace

Scheduler::Scheduler(RadixTree& tree, Tiers& tiers, Admission& admission,
                     const SchedulerSettings& settings)
    : tree_(&tree),
      tiers_(&tiers),
      admission_(&admission),
      settings_(settings),
      builder_(tree, settings.lists_whole_paths) {}

void Scheduler::add(Sequence* sequence) {
  sequence->rank.second = added_++;
  sequence->first_length = sequence->cursor.length;
  arrivals_.add(sequence, steps_);
}

void Scheduler::remove(Sequence* sequence) {
  if (sequence->first_length < 0) return;
  if (sequence->running) {
    stop(sequence);
  } else if (sequence->started) {
    suspended_.erase(sequence);
  } else {
    arrivals_.remove(sequence, steps_);
  }
  admission_->record_end(*sequence);
  next_forecast_ = 0;
}

void Scheduler::schedule() {
  while (tree_->pinned() > pin_limit()) suspend_last();
  admit();
  ready_pages();

  builder_.begin();
  caught_up_.clear();
  prefilling_.clear();
  for (Sequence* sequence : ready_) {
    const int rows = builder_.rows_needed(*sequence);
    int own_row = 1;  // Decoding is outside the prefill budget.
    if (rows > 1 || !serve(sequence, own_row)) prefilling_.emplace_back(rows, sequence);
  }
  share_prefill_budget();
  if (!step().rows.empty()) ++steps_;
}

// The device, and as much of the host as the best sequence needs in order to leave an eighth of the
// device to the others, such as its siblings.
int Scheduler::pin_limit() const {
  const PagePool& pool = tree_->pool();
  const int device = pool.device.capacity();
  const int longest = running_.empty() ? 0 : pages_for((*running_.begin())->cursor.length);
  return device + std::clamp(longest - (device - device / 8), 0, pool.host.capacity());
}

Sequence* Scheduler::next_to_run() const {
  Sequence* fresh = arrivals_.next(running_by_tenant_, count_of(running_));
  Sequence* resumed = suspended_.empty() ? nullptr : *suspended_.begin();
  if (!fresh || !resumed) return fresh ? fresh : resumed;
  // A tenant with nothing running goes ahead of others' suspended sequences, every other time.
  const bool shut_out = fresh->tenant != resumed->tenant && fresh->priority >= resumed->priority &&
                        !running_by_tenant_.contains(fresh->tenant);
  return fresh->rank < resumed->rank || (shut_out && fresh_turn_) ? fresh : resumed;
}

// A page of room for each running sequence keeps a newcomer from being suspended at once.
bool Scheduler::fits(const Sequence& sequence) const {
  const int pages = tree_->pinned() + RadixTree::pages_to_pin(sequence.cursor) + count_of(running_);
  return count_of(running_) < settings_.max_batch && pages <= pin_limit();
}

bool Scheduler::forecast_admits(const Sequence& sequence) {
  if (steps_ < next_forecast_) return false;
  if (admission_->admits(running_, sequence)) return true;
  next_forecast_ = steps_ + kStepsBetweenForecasts;
  return false;
}

// Suspends the sequences of lower priority that it outranks, as far as it needs their room.
bool Scheduler::make_way_for(const Sequence& next) {
  while (!running_.empty()) {
    const Sequence& last = **running_.rbegin();
    const bool outranks = next.rank < last.rank && next.priority > last.priority;
    if (!outranks) return fits(next) && forecast_admits(next);
    if (fits(next)) break;
    suspend_last();
  }
  return true;
}

void Scheduler::admit() {
  for (Sequence* next = next_to_run(); next && make_way_for(*next); next = next_to_run())
    start(next);
  // A newcomer that became the best may need less of the host than the last best did.
  while (tree_->pinned() > pin_limit()) suspend_last();
}

void Scheduler::start(Sequence* sequence) {
  fresh_turn_ = sequence->started || suspended_.empty();
  if (std::exchange(sequence->started, true)) {
    suspended_.erase(sequence);
  } else {
    arrivals_.remove(sequence, steps_);
  }
  sequence->place_among_running = running_.insert(running_.end(), sequence);
  ++running_by_tenant_[sequence->tenant];
  sequence->running = true;
  tiers_->note_use(sequence->cursor);
  tree_->pin(sequence->cursor);
}

void Scheduler::stop(Sequence* sequence) {
  tree_->unpin(sequence->cursor);
  sequence->running = false;
  const auto tenant = running_by_tenant_.find(sequence->tenant);
  if (--tenant->second == 0) running_by_tenant_.erase(tenant);
  running_.erase(sequence->place_among_running);
}

// Its pages stay until their slots are needed, and then sink, the last first.
void Scheduler::suspend_last() {
  Sequence* last = *running_.rbegin();
  stop(last);
  suspended_.insert(last);
  ++suspensions_;
}

void Scheduler::ready_pages() {
  const int prefill_pages = pages_for(settings_.prefill_chunk) + 1;
  tiers_->begin();
  ready_.clear();
  for (Sequence* sequence : running_) {
    if (tiers_->prepare(sequence->cursor, prefill_pages)) ready_.push_back(sequence);
  }
  const Sequence* upcoming = next_to_run();
  // About what the next few steps will take.
  const int headroom = prefill_pages + count_of(running_) / 8;
  tiers_->move(headroom, upcoming ? &upcoming->cursor : nullptr);
}

// Half goes to the best ranked, so that it cannot starve, and the rest to the shortest first, so
// that a short prompt does not wait for a long one.
void Scheduler::share_prefill_budget() {
  if (prefilling_.empty()) return;
  int first_share = ceil_div(settings_.prefill_chunk, 2);
  int budget = settings_.prefill_chunk - first_share;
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
  stats.runs_waiting = waiting();
}

}  // namespace reasoning_core
