#pragma once

#include <cstdint>
#include <list>
#include <unordered_map>
#include <vector>

#include "cache/radix_tree.h"
#include "schedule/admission.h"
#include "schedule/arrivals.h"
#include "tiers/tiers.h"

namespace reasoning_core {

// A namespace that has had nothing running for this many steps gets a turn: its next run starts,
// whatever has to be suspended to make room.
constexpr int kStepsBeforeTurn = 1024;
// A run that is on a turn is not suspended until it has grown by this many tokens.
constexpr int kTokensInTurn = 256;

// When there are more namespaces than places in the batch, a namespace that has waited for this
// many steps takes the place of one that has run for as many.
constexpr int kStepsInSlice = 64;

// The runs of one tenant, which is a namespace under all its salts. RunQueue keeps this object for
// as long as the tenant has any runs.
struct TenantRuns {
  // Returns the best ranked of the waiting and suspended runs, or null if there is none.
  ScheduledRun* next() const;
  // Returns the tenant's use of the pool: its pinned pages, and one page for each running run to
  // grow into.
  int pages() const { return tenant->pinned + static_cast<int>(running.size()); }

  const Tenant* tenant = nullptr;
  Arrivals arrivals{};
  RankedRuns running{};
  RankedRuns suspended{};
  // This is true once any of the runs has started.
  bool has_run = false;
  // This is the step at which `running` last became empty or stopped being empty.
  std::int64_t changed_at = 0;
  // This counts the steps in which the tenant had nothing running, since its last turn or since one
  // of its running runs ended.
  int steps_starved = 0;
  // A forecast changes little from step to step. So after a refusal, the next forecast waits for
  // this step, or until RunQueue's count of ended runs differs from ends_at_forecast.
  std::int64_t next_forecast = 0;
  std::uint64_t ends_at_forecast = 0;
  // This is the last step in which the tenant had a share of the prefill budget.
  std::int64_t last_prefill = -1;
};

// Decides which runs have a place in the batch, which wait to start, and which are suspended
// (preempted). The Scheduler then gives rows to the running ones. A suspended run keeps its tokens,
// but its KV may be evicted.
//
// Within a namespace, a run's rank is fixed when it first starts, and the worst ranked run is the
// one to be suspended. So the best ranked run goes on to its end, and later arrivals can overtake a
// suspended run only for a bounded time.
//
// Between namespaces, the batch and the pool are shared with max-min fairness: a namespace that
// needs room takes it from those that would still have more than it has. Runs that are too large to
// run side by side take turns, so that none starves.
//
// The paths of running runs are pinned, and after admit() the pinned pages fit in the pool.
class RunQueue {
 public:
  RunQueue(RadixTree& tree, Tiers& tiers, Admission& admission, int max_batch);

  // The caller owns the run, which must stay alive and keep its cursor held until remove().
  void add(ScheduledRun* run);
  // Removes a run in any state. It does nothing if the run was never added.
  void remove(ScheduledRun* run);
  // Starts, resumes and suspends runs. It is called before each step.
  void admit();
  // Advances the clock by which waits are measured. It is called for each step that has rows.
  void count_step();

  // Returns the tenants in the order of their shares at the last admit(), with the smallest first.
  std::list<TenantRuns>& tenants() { return tenants_; }
  const RankedRuns& running() const { return running_; }
  // Returns the runs that the last admit() started for the first time.
  const std::vector<ScheduledRun*>& newly_started() const { return newly_started_; }
  // Returns the run that is likely to start or resume next, or null.
  const ScheduledRun* upcoming() const;
  // Counts the runs that have never started.
  int queued() const { return queued_; }
  int suspended() const { return suspended_; }
  std::int64_t steps() const { return steps_; }
  std::int64_t suspensions() const { return suspensions_; }

 private:
  TenantRuns& runs_of(const ScheduledRun& run);
  bool goes_before(const TenantRuns& one, const TenantRuns& other) const;
  // Returns how many pages may be pinned at once.
  int pin_limit() const;
  // Returns how many more pages `next` needs than are available. The result is zero or negative if
  // there are enough.
  int pages_missing(const ScheduledRun& next) const;
  int slots_to_pin(const ScheduledRun& next) const;
  // Returns how many slots the run would pin if it shared nothing.
  int slots_alone(const ScheduledRun& run) const;
  bool batch_has_room() const;
  bool fits(const ScheduledRun& next) const { return batch_has_room() && pages_missing(next) <= 0; }
  bool forecast_admits(TenantRuns& own, const ScheduledRun& next);

  // Returns whether `next` may start, after suspending any runs that must give way to it. Here and
  // below, `own` is the tenant that wants to start a run.
  bool make_way_for(TenantRuns& own, ScheduledRun& next);
  void take_turn(const TenantRuns& own, ScheduledRun& next);
  bool take_fair_share(TenantRuns& own, const ScheduledRun& next);
  // Returns whether the tenant may take a place in a full batch from another tenant.
  bool can_take_place(const TenantRuns& own);
  bool is_below_share(const TenantRuns& own, int own_pages, int kept) const;
  // Returns one tenant's equal share of the device's pool.
  int fair_pages() const;
  int pages_to_spare(const TenantRuns& runs, int kept, bool spares_only_run) const;
  ScheduledRun* next_to_suspend(const TenantRuns& runs) const;
  TenantRuns* with_most_pages(int above, bool spares_only_run);
  TenantRuns* with_most_runs(const TenantRuns& except);
  void take_from(TenantRuns& victim);
  // Suspends runs until the pinned pages are within pin_limit().
  void shrink_to_pool();

  void start(TenantRuns& own, ScheduledRun* run);
  void stop(TenantRuns& own, ScheduledRun* run);
  void suspend_worst(TenantRuns& own);

  RadixTree* tree_;
  Tiers* tiers_;
  Admission* admission_;
  int max_batch_;
  std::list<TenantRuns> tenants_;
  std::unordered_map<const Tenant*, std::list<TenantRuns>::iterator> by_tenant_;
  // This set has the running runs of all the tenants.
  RankedRuns running_;
  // These tenants may still start a run in the current call of admit().
  std::vector<TenantRuns*> candidates_;
  std::vector<ScheduledRun*> newly_started_;
  // At most one run is on a turn. The turn ends when that run's path has turn_ends_at_ tokens.
  const ScheduledRun* on_turn_ = nullptr;
  int turn_ends_at_ = 0;
  int queued_ = 0;
  int suspended_ = 0;
  std::uint64_t added_ = 0;
  std::uint64_t ends_ = 0;
  std::int64_t steps_ = 0;
  std::int64_t suspensions_ = 0;
};

}  // namespace reasoning_core
