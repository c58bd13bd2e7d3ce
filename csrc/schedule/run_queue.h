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

// A namespace that has had nothing running for so many steps gets a turn.
constexpr int kStepsBeforeTurn = 1024;
// In a turn, one run is safe from other namespaces until it has grown by so many tokens.
constexpr int kTokensInTurn = 256;

// With more namespaces than places in the batch, one that has waited for so many steps takes the
// place of one that has run for as many.
constexpr int kStepsInSlice = 64;

// The runs of one namespace. It exists while there are any.
struct TenantRuns {
  // The one that is to start or resume next, or null.
  ScheduledRun* next() const;
  // Its pinned pages, and a page of room for each running run to grow into.
  int pages() const { return tenant->pinned + static_cast<int>(running.size()); }

  const Tenant* tenant = nullptr;
  Arrivals arrivals{};
  Ranked running{};
  Ranked suspended{};
  bool has_run = false;
  std::int64_t changed_at = 0;  // The step at which it last began or ceased to have any running.
  int steps_shut_out = 0;       // Since its last turn, or since one of its runs ended.
  // A forecast that refused changes little for some steps, unless a run ends.
  std::int64_t next_forecast = 0;
  std::uint64_t ends_at_forecast = 0;
  std::int64_t last_prefill = -1;  // The last step in which it had prefill rows.
};

// Decides which runs run, which wait and which are suspended.
//
// Within a namespace, a run's rank is fixed when it first runs, and the worst ranked is the
// one to be suspended. So the best runs to its end, and later arrivals can overtake a suspended one
// only for a bounded time.
//
// Between namespaces, the batch and the pool are shared max-min fairly: one that needs room takes
// it from those that would still have more than it. Runs that are too large to run side by
// side take turns, so that none starves.
//
// Running paths are pinned, and after admit() the pins do not exceed the pool.
class RunQueue {
 public:
  RunQueue(RadixTree& tree, Tiers& tiers, Admission& admission, int max_batch);

  void add(ScheduledRun* run);
  // Harmless if it was never added.
  void remove(ScheduledRun* run);
  // Starts and suspends runs, before a step.
  void admit();
  // After a step that had rows.
  void count_step();

  // The one that holds the least comes first. The order is that of the last admit().
  std::list<TenantRuns>& tenants() { return tenants_; }
  const Ranked& running() const { return running_; }
  // Those that the last admit() started for the first time.
  const std::vector<ScheduledRun*>& newly_started() const { return newly_started_; }
  // The run that is likely to start or resume next, or null.
  const ScheduledRun* upcoming() const;
  int queued() const { return queued_; }
  int suspended() const { return suspended_; }
  std::int64_t steps() const { return steps_; }
  std::int64_t suspensions() const { return suspensions_; }

 private:
  TenantRuns& runs_of(const ScheduledRun& run);
  bool goes_before(const TenantRuns& one, const TenantRuns& other) const;
  int pin_limit() const;
  int pages_short(const ScheduledRun& next) const;
  bool has_place() const;
  bool fits(const ScheduledRun& next) const { return has_place() && pages_short(next) <= 0; }
  bool forecast_admits(TenantRuns& own, const ScheduledRun& next);

  bool make_way_for(TenantRuns& own, ScheduledRun& next);
  void take_turn(const TenantRuns& own, ScheduledRun& next);
  bool take_fair_share(TenantRuns& own, const ScheduledRun& next);
  bool can_take_place(const TenantRuns& own);
  bool is_below_share(const TenantRuns& own, int own_pages, int kept) const;
  int fair_pages() const;
  int pages_to_spare(const TenantRuns& runs, int kept, bool spares_only_run) const;
  ScheduledRun* next_to_suspend(const TenantRuns& runs) const;
  TenantRuns* with_most_pages(int above, bool spares_only_run);
  TenantRuns* with_most_runs(const TenantRuns& except);
  void take_from(TenantRuns& victim);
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
  Ranked running_;                       // Of all the namespaces.
  std::vector<TenantRuns*> candidates_;  // Those that may still start a run before this step.
  std::vector<ScheduledRun*> newly_started_;
  const ScheduledRun* on_turn_ = nullptr;
  int turn_ends_at_ = 0;  // A length of that run.
  int queued_ = 0;
  int suspended_ = 0;
  std::uint64_t added_ = 0;
  std::uint64_t ends_ = 0;
  std::int64_t steps_ = 0;
  std::int64_t suspensions_ = 0;
};

}  // namespace reasoning_core
