#include "schedule/run_queue.h"

#include <algorithm>
#include <ranges>
#include <tuple>
#include <utility>

#include "base/fail.h"
#include "base/numeric.h"

namespace reasoning_core {
namespace {

constexpr int kStepsBetweenForecasts = 16;
// An attempt to start one tenant's run looks at all the other tenants, so admit() stops after this
// many attempts have failed.
constexpr int kMostRefusals = 64;

bool outranks(const ScheduledRun& one, const ScheduledRun& other) {
  return one.rank < other.rank && one.priority > other.priority;
}

// Every path fits in the pool by itself. So pages can be short only while another run is running,
// and a victim must exist.
TenantRuns& require_victim(TenantRuns* victim) {
  if (!victim) fail(ErrorCode::kInternal, "the scheduler found no run to suspend");
  return *victim;
}

}  // namespace

ScheduledRun* TenantRuns::next() const {
  ScheduledRun* fresh = arrivals.next();
  ScheduledRun* resumed = suspended.empty() ? nullptr : *suspended.begin();
  if (!fresh || !resumed) return fresh ? fresh : resumed;
  return fresh->rank < resumed->rank ? fresh : resumed;
}

RunQueue::RunQueue(RadixTree& tree, Tiers& tiers, Admission& admission, int max_batch)
    : tree_(&tree), tiers_(&tiers), admission_(&admission), max_batch_(max_batch) {}

TenantRuns& RunQueue::runs_of(const ScheduledRun& run) {
  const Tenant* tenant = run.cursor.page->tenant;
  const auto [place, is_new] = by_tenant_.try_emplace(tenant);
  if (is_new) place->second = tenants_.insert(tenants_.end(), {.tenant = tenant});
  return *place->second;
}

void RunQueue::add(ScheduledRun* run) {
  run->rank.second = added_++;
  run->first_length = run->cursor.length;
  tree_->move_anchor(run->anchor, run->cursor.page, false);
  runs_of(*run).arrivals.add(run, steps_);
  ++queued_;
}

void RunQueue::remove(ScheduledRun* run) {
  if (run->first_length < 0) return;
  TenantRuns& own = runs_of(*run);
  if (run->running) {
    stop(own, run);
    own.steps_starved = 0;
  } else if (run->started) {
    own.suspended.erase(run);
    --suspended_;
  } else {
    own.arrivals.remove(run, steps_);
    --queued_;
  }
  // A run that ends before it has caught up leaves its checkpoint for whoever tries again.
  if (run->anchor && run->anchor->index < run->cursor.page->index)
    tree_->checkpoints().keep(run->anchor);
  if (run->anchor) tree_->checkpoints().keep_last_records(run->anchor);
  tree_->move_anchor(run->anchor, nullptr, false);
  if (own.running.empty() && own.suspended.empty() && own.arrivals.empty())
    tenants_.erase(by_tenant_.extract(own.tenant).mapped());
  admission_->record_end(*run);
  ++ends_;
}

void RunQueue::count_step() {
  ++steps_;
  for (TenantRuns& runs : tenants_) runs.steps_starved += runs.running.empty() ? 1 : 0;
}

const ScheduledRun* RunQueue::upcoming() const {
  for (const TenantRuns& runs : tenants_) {
    if (const ScheduledRun* next = runs.next()) return next;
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
  candidates_.clear();
  for (TenantRuns& runs : tenants_) {
    if (!runs.arrivals.empty() || !runs.suspended.empty()) candidates_.push_back(&runs);
  }
  for (int refusals = 0; !candidates_.empty() && refusals < kMostRefusals;) {
    TenantRuns& own = **std::ranges::min_element(candidates_, goes_first);
    if (ScheduledRun* next = own.next(); next && make_way_for(own, *next)) {
      start(own, next);
    } else {
      refusals += next ? 1 : 0;
      std::erase(candidates_, &own);
    }
  }
  // The pin limit may have fallen, if a run that has just started is its tenant's best ranked and
  // is shorter than the previous best.
  shrink_to_pool();
  tenants_.sort([&](const auto& one, const auto& other) { return goes_first(&one, &other); });
}

// Tenants are ordered by the larger of their shares of the batch and of the pool. Among tenants
// with no share, a new arrival is tried first, and then the tenant that has starved for longest.
bool RunQueue::goes_before(const TenantRuns& one, const TenantRuns& other) const {
  const auto place = [this](const TenantRuns& runs) {
    const double of_batch = 1.0 * count_of(runs.running) / max_batch_;
    const double of_pool = 1.0 * runs.pages() / tree_->pool().device.capacity();
    const bool was_tried = runs.has_run || runs.steps_starved > 0;
    return std::tuple(std::max(of_batch, of_pool), was_tried, -runs.steps_starved);
  };
  return place(one) < place(other);
}

// The limit is normally the device's capacity. If a tenant's best ranked run would leave less than
// an eighth of the device to other runs, such as its siblings, host slots make up the difference.
int RunQueue::pin_limit() const {
  int largest = on_turn_ ? slots_alone(*on_turn_) : 0;
  for (const TenantRuns& runs : tenants_) {
    if (!runs.running.empty()) largest = std::max(largest, slots_alone(**runs.running.begin()));
  }
  largest += tree_->part_sizes().spare_slots();
  const PagePool& pool = tree_->pool();
  const int device = pool.device.capacity();
  return device + std::clamp(largest - (device - device / 8), 0, pool.host.capacity());
}

// After a probe, the anchor is still on the detour, which is the longer path.
int RunQueue::slots_alone(const ScheduledRun& run) const {
  const int anchored = run.anchor ? run.anchor->index + 1 : 0;
  return tree_->part_sizes().slots_for(std::max(anchored, pages_for(run.cursor.length)));
}

int RunQueue::slots_to_pin(const ScheduledRun& next) const {
  return tree_->slots_to_pin(next.cursor, next.anchor ? next.anchor : next.cursor.page);
}

// One page is set aside for each running run to grow into, so that a run which starts is not
// suspended again at once.
int RunQueue::pages_missing(const ScheduledRun& next) const {
  return tree_->pinned() + slots_to_pin(next) + count_of(running_) - pin_limit();
}

bool RunQueue::batch_has_room() const { return count_of(running_) < max_batch_; }

bool RunQueue::forecast_admits(TenantRuns& own, const ScheduledRun& next) {
  if (steps_ < own.next_forecast && own.ends_at_forecast == ends_) return false;
  if (admission_->admits(running_, next)) return true;
  own.next_forecast = steps_ + kStepsBetweenForecasts;
  own.ends_at_forecast = ends_;
  return false;
}

bool RunQueue::make_way_for(TenantRuns& own, ScheduledRun& next) {
  if (own.steps_starved >= kStepsBeforeTurn && own.running.empty() && !on_turn_) {
    take_turn(own, next);
    own.steps_starved = 0;
    return true;
  }
  if (tenants_.size() > 1 && take_fair_share(own, next)) return true;
  // A higher priority lets a run suspend only runs of its own namespace.
  while (const ScheduledRun* worst = next_to_suspend(own)) {
    if (!outranks(next, *worst)) break;
    if (fits(next)) return true;
    suspend_worst(own);
  }
  return running_.empty() || (fits(next) && forecast_admits(own, next));
}

void RunQueue::take_turn(const TenantRuns& own, ScheduledRun& next) {
  while (!running_.empty() && !fits(next))
    take_from(
        require_victim(pages_missing(next) > 0 ? with_most_pages(0, false) : with_most_runs(own)));
  on_turn_ = &next;
  turn_ends_at_ = next.cursor.length + kTokensInTurn;
}

// Makes room for `next` at the expense of tenants that have more, and returns whether it can start.
// It first checks that both a place in the batch and the pages can be had, so that no run is
// suspended in vain.
bool RunQueue::take_fair_share(TenantRuns& own, const ScheduledRun& next) {
  if (!batch_has_room() && !can_take_place(own)) return false;
  const int own_pages = own.pages() + slots_to_pin(next) + 1;
  // A run cannot give up only some of its pages. So another tenant's only run is spared if this
  // tenant is already running and has half of its equal share.
  const bool spares_only_run = !own.running.empty() && own.pages() >= fair_pages() / 2;
  // Other tenants keep this many pages. Without the margin of a quarter, tenants that are all near
  // their shares would keep suspending each other's runs.
  const int kept = own.running.empty() ? own_pages : own_pages + own_pages / 4;
  int surplus = 0;
  for (const TenantRuns& runs : tenants_) surplus += pages_to_spare(runs, kept, spares_only_run);
  if (pages_missing(next) > surplus) return false;
  if (!is_below_share(own, own_pages, kept) && !forecast_admits(own, next)) return false;
  while (!fits(next)) {
    TenantRuns* victim =
        pages_missing(next) > 0 ? with_most_pages(kept, spares_only_run) : with_most_runs(own);
    if (!victim) return false;
    take_from(*victim);
  }
  return true;
}

bool RunQueue::can_take_place(const TenantRuns& own) {
  const TenantRuns* victim = with_most_runs(own);
  if (!victim) return false;
  if (count_of(victim->running) > count_of(own.running) + 1 || !own.has_run) return true;
  return own.running.empty() &&
         steps_ - std::max(own.changed_at, victim->changed_at) >= kStepsInSlice;
}

// The forecast covers all the tenants' runs, so it must not hold back a tenant that has little. It
// still applies among tenants that are all near their shares.
bool RunQueue::is_below_share(const TenantRuns& own, int own_pages, int kept) const {
  const int fair = fair_pages();
  if (own.running.empty() || own_pages <= fair / 2) return true;
  return own_pages <= fair && std::ranges::any_of(tenants_, [&](const TenantRuns& runs) {
           return runs.pages() > std::max(fair, kept);
         });
}

int RunQueue::fair_pages() const { return tree_->pool().device.capacity() / count_of(tenants_); }

// Counts the tenant's pages beyond `kept` that may be taken from it.
int RunQueue::pages_to_spare(const TenantRuns& runs, int kept, bool spares_only_run) const {
  if (!next_to_suspend(runs) || (spares_only_run && runs.running.size() == 1)) return 0;
  if (on_turn_ && on_turn_->cursor.page->tenant == runs.tenant)
    kept = std::max(kept, slots_alone(*on_turn_) + 1);
  return std::max(0, runs.pages() - kept);
}

// Returns the tenant's worst-ranked running run that is not on a turn, or null.
ScheduledRun* RunQueue::next_to_suspend(const TenantRuns& runs) const {
  for (ScheduledRun* run : std::views::reverse(runs.running)) {
    if (run != on_turn_) return run;
  }
  return nullptr;
}

// Only tenants with more than `above` pages and a run to suspend are considered.
TenantRuns* RunQueue::with_most_pages(int above, bool spares_only_run) {
  TenantRuns* most = nullptr;
  for (TenantRuns& runs : tenants_) {
    if (pages_to_spare(runs, above, spares_only_run) > 0 && (!most || runs.pages() > most->pages()))
      most = &runs;
  }
  return most;
}

// A tie goes to the tenant that has been running for longest.
TenantRuns* RunQueue::with_most_runs(const TenantRuns& except) {
  const auto weight = [](const TenantRuns& runs) {
    return std::pair(runs.running.size(), -runs.changed_at);
  };
  TenantRuns* most = nullptr;
  for (TenantRuns& runs : tenants_) {
    if (&runs != &except && next_to_suspend(runs) && (!most || weight(runs) > weight(*most)))
      most = &runs;
  }
  return most;
}

// The victim starts no more runs before this step, so that two tenants cannot take from each other
// for ever.
void RunQueue::take_from(TenantRuns& victim) {
  suspend_worst(victim);
  std::erase(candidates_, &victim);
}

// A tenant's only run is spared while some tenant with several runs has more than half of its equal
// share.
void RunQueue::shrink_to_pool() {
  while (tree_->pinned() > pin_limit()) {
    TenantRuns* victim = with_most_pages(fair_pages() / 2, true);
    suspend_worst(require_victim(victim ? victim : with_most_pages(0, false)));
  }
}

void RunQueue::start(TenantRuns& own, ScheduledRun* run) {
  if (std::exchange(run->started, true)) {
    own.suspended.erase(run);
    --suspended_;
  } else {
    own.arrivals.remove(run, steps_);
    --queued_;
    newly_started_.push_back(run);
  }
  if (own.running.empty()) own.changed_at = steps_;
  own.has_run = run->running = true;
  own.running.insert(own.running.end(), run);
  running_.insert(running_.end(), run);
  tiers_->note_use(run->cursor);
  tree_->pin(run->cursor);
  tree_->pin_anchor(run->anchor);
}

void RunQueue::stop(TenantRuns& own, ScheduledRun* run) {
  tree_->unpin_anchor(run->anchor);
  tree_->unpin(run->cursor);
  run->running = false;
  own.running.erase(run);
  running_.erase(run);
  if (own.running.empty()) own.changed_at = steps_;
  if (run == on_turn_) on_turn_ = nullptr;
}

// The run's blocks stay where they are until their slots are needed. They then move to lower tiers
// or are evicted, from the end of the path first.
void RunQueue::suspend_worst(TenantRuns& own) {
  ScheduledRun* worst = next_to_suspend(own);
  stop(own, worst);
  own.suspended.insert(worst);
  ++suspended_;
  ++suspensions_;
}

}  // namespace reasoning_core
