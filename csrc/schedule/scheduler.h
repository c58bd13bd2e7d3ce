#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "cache/radix_tree.h"
#include "schedule/run_queue.h"
#include "schedule/step_builder.h"
#include "tiers/tiers.h"

namespace reasoning_core {

struct SchedulerSettings {
  // At most this many runs are running at once.
  int max_batch;
  // A step has at most this many prefill rows, beside one row for each decoding run.
  int prefill_chunk;
  // If this is false, Step::pages omits the ancestors of the pages that have rows. A simulation
  // reads no KV, and listing whole paths would be most of its work.
  bool lists_whole_paths = true;
};

// Builds each step, with continuous batching and chunked prefill. Its RunQueue decides which runs
// are running, Tiers brings their blocks to the device, and the Scheduler decides how many rows
// each run gets. Both the engine and the simulator use it.
//
// The pinned pages never exceed the pool when a step is built, so every running run gets its slots,
// either at once or after transfers.
class Scheduler {
 public:
  Scheduler(RadixTree& tree, Tiers& tiers, Admission& admission, const SchedulerSettings& settings);

  // The run's path must fit in the pool, now and whenever a step is built.
  void add(ScheduledRun* run) { queue_.add(run); }
  // Removes a run in any state. It does nothing if the run was never added.
  void remove(ScheduledRun* run) { queue_.remove(run); }
  // Counts the runs that have never started. waiting() counts the suspended runs too.
  int queued() const { return queue_.queued(); }
  int waiting() const { return queue_.suspended() + queued(); }
  int runs() const { return static_cast<int>(queue_.running().size()) + waiting(); }
  bool idle() const { return runs() == 0; }

  // Builds the next step, which may have no rows. `complete` adds the caller's samples and drafts.
  // No slot may be taken after it has returned, until the step has run.
  void schedule(const std::function<void()>& complete = [] {});
  Step& step() { return builder_.step(); }
  StepBuilder& builder() { return builder_; }
  // Returns the rows whose outputs the runs need. Each run's rows are in the order of their
  // positions.
  const std::vector<OutputRow>& outputs() const { return builder_.outputs(); }
  // Returns the runs that need no more rows once this step is done, unless their paths grow.
  const std::vector<ScheduledRun*>& caught_up() const { return caught_up_; }
  // Returns the runs that started for the first time in the last schedule().
  const std::vector<ScheduledRun*>& newly_started() const { return queue_.newly_started(); }

  // Counts the running runs that this step leaves out, because they wait for blocks or sit out.
  int stalled() const { return static_cast<int>(queue_.running().size() - ready_.size()); }
  // Returns whether this step leaves some prefill for the next.
  bool is_prefilling() const { return caught_up_.size() < ready_.size(); }
  std::vector<ScheduledRun*> running() const {
    return {queue_.running().begin(), queue_.running().end()};
  }
  void report(Stats& stats) const;

 private:
  // One tenant's part of the step that is being built.
  struct TenantPart {
    TenantRuns* runs;
    // The tenant's runs in ready_ end at this index, and start where the previous tenant's end.
    std::size_t ready_end;
    // This is the sum of ScheduledRun::setup_tokens over the runs that catch up in this step.
    int setup_tokens = 0;
    // These runs need prefill, and each is paired with the number of rows that it needs. The best
    // ranked run comes first, until prefill() sorts them by their rows.
    std::vector<std::pair<int, ScheduledRun*>> prefilling{};
  };

  // Runs a round of Tiers, and fills ready_ and parts_.
  void prepare_pages();
  // Moves the run's anchor to the best checkpoint, and returns whether that is ready for a step.
  bool prepare_parts(ScheduledRun& run, int most_pages);
  void add_decoding_rows();
  void share_prefill_budget();
  // Gives up to `budget` rows to the tenant's prefilling runs, and returns how many they took.
  int prefill(TenantPart& part, int budget);
  // Adds the run's rows, and subtracts them from `budget`. Returns true if the run has caught up.
  bool serve(TenantPart& part, ScheduledRun* run, int& budget);

  RadixTree* tree_;
  Tiers* tiers_;
  int prefill_chunk_;
  RunQueue queue_;
  StepBuilder builder_;
  std::vector<TenantPart> parts_;
  // These running runs can have rows in this step. They are grouped by tenant.
  std::vector<ScheduledRun*> ready_;
  std::vector<ScheduledRun*> caught_up_;
};

}  // namespace reasoning_core
