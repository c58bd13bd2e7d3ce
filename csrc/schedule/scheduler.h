#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "cache/radix_tree.h"
#include "schedule/admission.h"
#include "schedule/arrivals.h"
#include "schedule/step_builder.h"
#include "tiers/tiers.h"

namespace reasoning_core {

struct SchedulerSettings {
  int max_batch;
  int prefill_chunk;
  // A simulation reads no pages, and listing them all would be most of its work.
  bool lists_whole_paths = true;
};

// Decides which sequences run and which rows each step computes.
//
// A sequence's rank is fixed when it first runs, and the worst ranked is the one to be suspended.
// So the best of all runs to its end, and later arrivals can overtake a suspended one only for a
// bounded time. Running paths are pinned, and the pins never exceed the pool when a step is built,
// so every running sequence gets its slots, at once or after transfers.
class Scheduler {
 public:
  Scheduler(RadixTree& tree, Tiers& tiers, Admission& admission, const SchedulerSettings& settings);

  // The sequence's path must fit the pool, now and whenever a step is built.
  void add(Sequence* sequence);
  // Harmless if it was never added.
  void remove(Sequence* sequence);
  int queued() const { return arrivals_.size(); }
  int waiting() const { return static_cast<int>(suspended_.size()) + queued(); }
  int runs() const { return static_cast<int>(running_.size()) + waiting(); }
  bool idle() const { return running_.empty() && suspended_.empty() && queued() == 0; }

  // Builds the next step, without samples. Its rows may be none.
  void schedule();
  Step& step() { return builder_.step(); }
  StepBuilder& builder() { return builder_; }
  // Each sequence's come in position order.
  const std::vector<OutputRow>& outputs() const { return builder_.outputs(); }
  // Those that need nothing more once the step is done, unless they grow.
  const std::vector<Sequence*>& caught_up() const { return caught_up_; }

  // Running sequences that this step leaves out, since their pages are on their way.
  int stalled() const { return static_cast<int>(running_.size() - ready_.size()); }
  // Whether this step leaves prefill for the next.
  bool is_prefilling() const { return caught_up_.size() < ready_.size(); }
  std::vector<Sequence*> running() const { return {running_.begin(), running_.end()}; }
  void report(Stats& stats) const;

 private:
  int pin_limit() const;
  Sequence* next_to_run() const;
  bool fits(const Sequence& sequence) const;
  bool forecast_admits(const Sequence& sequence);
  bool make_way_for(const Sequence& next);
  void admit();
  void start(Sequence* sequence);
  void stop(Sequence* sequence);
  void suspend_last();
  void ready_pages();
  void share_prefill_budget();
  bool serve(Sequence* sequence, int& budget);

  RadixTree* tree_;
  Tiers* tiers_;
  Admission* admission_;
  SchedulerSettings settings_;
  StepBuilder builder_;
  Arrivals arrivals_;
  Ranked running_;
  Ranked suspended_;
  std::map<Tenant, int> running_by_tenant_;
  std::vector<Sequence*> ready_;
  std::vector<std::pair<int, Sequence*>> prefilling_;  // With the rows that each needs.
  std::vector<Sequence*> caught_up_;
  bool fresh_turn_ = true;  // The last one to start did not overtake a suspended one.
  std::uint64_t added_ = 0;
  std::int64_t steps_ = 0;
  std::int64_t next_forecast_ = 0;  // A step.
  std::int64_t suspensions_ = 0;
};

}  // namespace reasoning_core
