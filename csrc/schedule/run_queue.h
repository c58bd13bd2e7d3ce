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
// In a turn, one sequence is safe from other namespaces until it has grown by so many tokens.
constexpr int kTokensInTurn = 256;

// With more namespaces than places in the batch, one that has waited for so many steps takes the
// place of one that has run for as many.
constexpr int kStepsInSlice = 64;

// The sequences of one namespace. It exists while there are any.
struct TenantRuns {
  // The one that is to start or resume next, or null.
  Sequence* next() const;
  // Its pinned pages, and a page of room for each running sequence to grow into.
  int pages() const { return tenant->pinned + static_cast<int>(running.size()); }

  const Tenant* tenant = nullptr;
  Arrivals arrivals{};
  Ranked running{};
  Ranked suspended{};
  bool has_run = false;
  std::int64_t changed_at = 0;  // The step at which it last began or ceased to have any running.
  int steps_shut_out = 0;       // Since its last turn, or since one of its sequences ended.
  // A forecast that refused changes little for some steps, unless a sequence ends.
  std::int64_t next_forecast = 0;
  std::uint64_t ends_at_forecast = 0;
  std::int64_t last_prefill = -1;  // The last step in which it had prefill rows.
};

// Decides which sequences run, which wait and which are suspended.
//
// Within a namespace, a sequence's rank is fixed when it first runs, and the worst ranked is the
// one to be suspended. So the best runs to its end, and later arrivals can overtake a suspended one
// only for a bounded time.
//
// Between namespaces, the batch and the pool are shared max-min fairly: one that needs room takes
// it from those that would still have more than it. Sequences that are too large to run side by
// side take turns, so that none starves.
//
// Running paths are pinned, and after admit() the pins do not exceed the pool.
class RunQueue {
 public:
  RunQueue(RadixTree& tree, Tiers& tiers, Admission& admission, int max_batch);

  void add(Sequence* sequence);
  // Harmless if it was never added.
  void remove(Sequence* sequence);
  // Starts and suspends sequences, before a step.
  void admit();
  // After a step that had rows.
  void count_step();

  // The one that holds the least comes first. The order is that of the last admit().
  std::list<TenantRuns>& tenants() { return tenants_; }
  const Ranked& running() const { return running_; }
  // Those that the last admit() started for the first time.
  const std::vector<Sequence*>& newly_started() const { return newly_started_; }
  // The sequence that is likely to start or resume next, or null.
  const Sequence* upcoming() const;
  int queued() const { return queued_; }
  int suspended() const { return suspended_; }
  std::int64_t steps() const { return steps_; }
  std::int64_t suspensions() const { return suspensions_; }

 private:
  TenantRuns& runs_of(const Sequence& sequence);
  bool goes_before(const TenantRuns& one, const TenantRuns& other) const;
  int pin_limit() const;
  int pages_short(const Sequence& next) const;
  bool has_place() const;
  bool fits(const Sequence& next) const { return has_place() && pages_short(next) <= 0; }
  bool forecast_admits(TenantRuns& own, const Sequence& next);

  bool make_way_for(TenantRuns& own, Sequence& next);
  void take_turn(const TenantRuns& own, Sequence& next);
  bool take_fair_share(TenantRuns& own, const Sequence& next);
  bool can_take_place(const TenantRuns& own);
  bool is_below_share(const TenantRuns& own, int own_pages, int kept) const;
  int fair_pages() const;
  int pages_to_spare(const TenantRuns& runs, int kept, bool spares_only_run) const;
  Sequence* next_to_suspend(const TenantRuns& runs) const;
  TenantRuns* with_most_pages(int above, bool spares_only_run);
  TenantRuns* with_most_runs(const TenantRuns& except);
  void take_from(TenantRuns& victim);
  void shrink_to_pool();

  void start(TenantRuns& own, Sequence* sequence);
  void stop(TenantRuns& own, Sequence* sequence);
  void suspend_worst(TenantRuns& own);

  RadixTree* tree_;
  Tiers* tiers_;
  Admission* admission_;
  int max_batch_;
  std::list<TenantRuns> tenants_;
  std::unordered_map<const Tenant*, std::list<TenantRuns>::iterator> by_tenant_;
  Ranked running_;                       // Of all the namespaces.
  std::vector<TenantRuns*> candidates_;  // Those that may still start a sequence before this step.
  std::vector<Sequence*> newly_started_;
  const Sequence* on_turn_ = nullptr;
  int turn_ends_at_ = 0;  // A length of that sequence.
  int queued_ = 0;
  int suspended_ = 0;
  std::uint64_t added_ = 0;
  std::uint64_t ends_ = 0;
  std::int64_t steps_ = 0;
  std::int64_t suspensions_ = 0;
};

}  // namespace reasoning_core
