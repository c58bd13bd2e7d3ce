#include "schedule/run_queue.h"

#include <algorithm>
#include <utility>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

constexpr int kStepsBetweenForecasts = 16;

bool outranks(const Sequence& one, const Sequence& other) {
  return one.rank < other.rank && one.priority > other.priority;
}

}  // namespace

Sequence* TenantRuns::next() const {
  Sequence* fresh = arrivals.next();
  Sequence* resumed = suspended.empty() ? nullptr : *suspended.begin();
  if (!fresh || !resumed) return fresh ? fresh : resumed;
  return fresh->rank < resumed->rank ? fresh : resumed;
}

RunQueue::RunQueue(RadixTree& tree, Tiers& tiers, Admission& admission, int max_batch)
    : tree_(&tree), tiers_(&tiers), admission_(&admission), max_batch_(max_batch) {}

TenantRuns& RunQueue::runs_of(const Sequence& sequence) {
  const Tenant* tenant = sequence.cursor.page->tenant;
  const auto [place, is_new] = by_tenant_.try_emplace(tenant);
  if (is_new) place->second = tenants_.insert(tenants_.end(), {.tenant = tenant});
  return *place->second;
}

void RunQueue::add(Sequence* sequence) {
  sequence->rank.second = added_++;
  sequence->first_length = sequence->cursor.length;
  runs_of(*sequence).arrivals.add(sequence, steps_);
  ++queued_;
}

void RunQueue::remove(Sequence* sequence) {
  if (sequence->first_length < 0) return;
  TenantRuns& own = runs_of(*sequence);
  if (sequence->running) {
    stop(own, sequence);
    own.steps_shut_out = 0;
  } else if (sequence->started) {
    own.suspended.erase(sequence);
    --suspended_;
  } else {
    own.arrivals.remove(sequence, steps_);
    --queued_;
  }
  if (own.running.empty() && own.suspended.empty() && own.arrivals.empty())
    tenants_.erase(by_tenant_.extract(own.tenant).mapped());
  admission_->record_end(*sequence);
  for (TenantRuns& runs : tenants_) runs.next_forecast = 0;
}

void RunQueue::count_step() {
  ++steps_;
  for (TenantRuns& runs : tenants_) runs.steps_shut_out += runs.running.empty() ? 1 : 0;
}

const Sequence* RunQueue::upcoming() const {
  for (const TenantRuns& runs : tenants_) {
    if (const Sequence* next = runs.next()) return next;
  }
  return nullptr;
}

void RunQueue::admit() {
  const auto goes_first = [this](const TenantRuns* one, const TenantRuns* other) {
    return goes_before(*one, *other);
  };
  if (on_turn_ && on_turn_->cursor.length >= turn_ends_at_) on_turn_ = nullptr;
  newly_started_.clear();
  shrink_to_pool();
  for (TenantRuns& runs : tenants_) candidates_.push_back(&runs);
  while (!candidates_.empty()) {
    TenantRuns& own = **std::ranges::min_element(candidates_, goes_first);
    if (Sequence* next = own.next(); next && make_way_for(own, *next)) {
      start(own, next);
    } else {
      std::erase(candidates_, &own);
    }
  }
  // A newcomer that became the best may need less of the host than the last best did.
  shrink_to_pool();
  tenants_.sort([&](const auto& one, const auto& other) { return goes_first(&one, &other); });
}

// By the larger of its two shares, and then by how long it has been shut out.
bool RunQueue::goes_before(const TenantRuns& one, const TenantRuns& other) const {
  const auto place = [this](const TenantRuns& runs) {
    const double of_batch = 1.0 * count_of(runs.running) / max_batch_;
    const double of_pool = 1.0 * runs.pages() / tree_->pool().device.capacity();
    return std::pair(std::max(of_batch, of_pool), -runs.steps_shut_out);
  };
  return place(one) < place(other);
}

// The device, and as much of the host as a namespace's best sequence needs in order to leave an
// eighth of the device to the others, such as its siblings.
int RunQueue::pin_limit() const {
  int longest = on_turn_ ? on_turn_->cursor.length : 0;
  for (const TenantRuns& runs : tenants_) {
    if (!runs.running.empty()) longest = std::max(longest, (*runs.running.begin())->cursor.length);
  }
  const PagePool& pool = tree_->pool();
  const int device = pool.device.capacity();
  return device + std::clamp(pages_for(longest) - (device - device / 8), 0, pool.host.capacity());
}

// A page of room for each running sequence keeps a newcomer from being suspended at once.
int RunQueue::pages_short(const Sequence& next) const {
  return tree_->pinned() + RadixTree::pages_to_pin(next.cursor) + count_of(running_) - pin_limit();
}

bool RunQueue::has_place() const { return count_of(running_) < max_batch_; }

bool RunQueue::forecast_admits(TenantRuns& own, const Sequence& next) {
  if (steps_ < own.next_forecast) return false;
  if (admission_->admits({running_, tree_->pinned()}, next)) return true;
  own.next_forecast = steps_ + kStepsBetweenForecasts;
  return false;
}

bool RunQueue::make_way_for(TenantRuns& own, Sequence& next) {
  if (own.steps_shut_out >= kStepsBeforeTurn && own.running.empty() && !on_turn_) {
    take_turn(own, next);
    own.steps_shut_out = 0;
    return true;
  }
  if (tenants_.size() > 1 && take_fair_share(own, next)) return true;
  // A priority is a claim on the room of the same namespace's sequences alone.
  while (!own.running.empty() && outranks(next, **own.running.rbegin())) {
    if (fits(next)) return true;
    suspend_worst(own);
  }
  return running_.empty() || (fits(next) && forecast_admits(own, next));
}

void RunQueue::take_turn(const TenantRuns& own, Sequence& next) {
  while (!running_.empty() && !fits(next))
    take_from(pages_short(next) > 0 ? *with_most_pages(&own) : *with_most_runs(own));
  on_turn_ = &next;
  turn_ends_at_ = next.cursor.length + kTokensInTurn;
}

// Nobody is suspended unless both a place in the batch and the pages can be had.
bool RunQueue::take_fair_share(TenantRuns& own, const Sequence& next) {
  if (!has_place()) {
    // With more namespaces than places, one that has just come still need not wait.
    const int own_runs = own.has_run ? count_of(own.running) + 1 : 0;
    const TenantRuns* victim = with_most_runs(own);
    if (!victim || count_of(victim->running) <= own_runs) return false;
  }
  if (!can_take_pages(own, next)) return false;
  // The forecast for all must not hold back one that keeps within its own part of the memory.
  const bool keeps_to_its_part =
      own.running.empty() ||
      (steps_ >= own.next_forecast &&
       admission_->admits({own.running, own.tenant->pinned, count_of(tenants_)}, next));
  if (!keeps_to_its_part && !forecast_admits(own, next)) return false;
  while (!fits(next)) {
    TenantRuns* victim = pages_short(next) > 0 ? with_most_pages(&own) : with_most_runs(own);
    if (!victim) return false;
    take_from(*victim);
  }
  return true;
}

// Whether the pages that others have beyond what `own` would then have make up for what is short.
bool RunQueue::can_take_pages(const TenantRuns& own, const Sequence& next) const {
  const int own_pages = own.pages() + RadixTree::pages_to_pin(next.cursor) + 1;
  int surplus = 0;
  for (const TenantRuns& runs : tenants_)
    surplus += may_lose(runs) ? std::max(0, runs.pages() - own_pages) : 0;
  return pages_short(next) <= surplus;
}

bool RunQueue::may_lose(const TenantRuns& runs) const {
  return !runs.running.empty() && *runs.running.rbegin() != on_turn_;
}

TenantRuns* RunQueue::with_most_pages(const TenantRuns* except) {
  TenantRuns* most = nullptr;
  for (TenantRuns& runs : tenants_) {
    if (&runs != except && may_lose(runs) && (!most || runs.pages() > most->pages())) most = &runs;
  }
  return most;
}

TenantRuns* RunQueue::with_most_runs(const TenantRuns& except) {
  TenantRuns* most = nullptr;
  for (TenantRuns& runs : tenants_) {
    if (&runs != &except && may_lose(runs) && (!most || runs.running.size() > most->running.size()))
      most = &runs;
  }
  return most;
}

// It starts nothing more before this step, so that two cannot take from each other for ever.
void RunQueue::take_from(TenantRuns& victim) {
  suspend_worst(victim);
  std::erase(candidates_, &victim);
}

// One path always fits, so while there are too many pins, some other sequence is running.
void RunQueue::shrink_to_pool() {
  while (tree_->pinned() > pin_limit()) {
    if (TenantRuns* victim = with_most_pages(nullptr)) {
      suspend_worst(*victim);
    } else {
      on_turn_ = nullptr;  // Only its own namespace is left, in which rank decides.
    }
  }
}

void RunQueue::start(TenantRuns& own, Sequence* sequence) {
  if (std::exchange(sequence->started, true)) {
    own.suspended.erase(sequence);
    --suspended_;
  } else {
    own.arrivals.remove(sequence, steps_);
    --queued_;
    newly_started_.push_back(sequence);
  }
  own.has_run = sequence->running = true;
  own.running.insert(own.running.end(), sequence);
  running_.insert(running_.end(), sequence);
  tiers_->note_use(sequence->cursor);
  tree_->pin(sequence->cursor);
}

void RunQueue::stop(TenantRuns& own, Sequence* sequence) {
  tree_->unpin(sequence->cursor);
  sequence->running = false;
  own.running.erase(sequence);
  running_.erase(sequence);
  if (sequence == on_turn_) on_turn_ = nullptr;
}

// Its pages stay until their slots are needed, and then sink, the last first.
void RunQueue::suspend_worst(TenantRuns& own) {
  Sequence* worst = *own.running.rbegin();
  stop(own, worst);
  own.suspended.insert(worst);
  ++suspended_;
  ++suspensions_;
}

}  // namespace reasoning_core
