#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "cache/radix_tree.h"
#include "schedule/run_queue.h"
#include "schedule/step_builder.h"
#include "tiers/tiers.h"

namespace reasoning_core {

struct SchedulerSettings {
  int max_batch;
  int prefill_chunk;
  // A simulation reads no pages, and listing them all would be most of its work.
  bool lists_whole_paths = true;
};

// Decides which rows each step computes, for the runs that its RunQueue lets run.
//
// The pins never exceed the pool when a step is built, so every running run gets its slots, at
// once or after transfers.
class Scheduler {
 public:
  Scheduler(RadixTree& tree, Tiers& tiers, Admission& admission, const SchedulerSettings& settings);

  // The run's path must fit the pool, now and whenever a step is built.
  void add(ScheduledRun* run) { queue_.add(run); }
  // Harmless if it was never added.
  void remove(ScheduledRun* run) { queue_.remove(run); }
  int queued() const { return queue_.queued(); }
  int waiting() const { return queue_.suspended() + queued(); }
  int runs() const { return static_cast<int>(queue_.running().size()) + waiting(); }
  bool idle() const { return runs() == 0; }

  // Builds the next step, without samples. Its rows may be none.
  void schedule();
  Step& step() { return builder_.step(); }
  StepBuilder& builder() { return builder_; }
  // Each run's come in position order.
  const std::vector<OutputRow>& outputs() const { return builder_.outputs(); }
  // Those that need nothing more once the step is done, unless they grow.
  const std::vector<ScheduledRun*>& caught_up() const { return caught_up_; }
  // Those that have left the queue for this step, and had never run before.
  const std::vector<ScheduledRun*>& newly_started() const { return queue_.newly_started(); }

  // Running runs that this step leaves out, as when their pages are on their way.
  int stalled() const { return static_cast<int>(queue_.running().size() - ready_.size()); }
  // Whether this step leaves prefill for the next.
  bool is_prefilling() const { return caught_up_.size() < ready_.size(); }
  std::vector<ScheduledRun*> running() const {
    return {queue_.running().begin(), queue_.running().end()};
  }
  void report(Stats& stats) const;

 private:
  // What one namespace has in the step that is being built.
  struct Part {
    TenantRuns* runs;
    std::size_t ready_end;  // Its runs in ready_ end here, and start where the last part's end.
    int setup_tokens = 0;
    // With the rows that each needs, best ranked first.
    std::vector<std::pair<int, ScheduledRun*>> prefilling{};
  };

  void ready_pages();
  void add_decoding_rows();
  void share_prefill_budget();
  int prefill(Part& part, int budget);
  bool serve(Part& part, ScheduledRun* run, int& budget);

  Tiers* tiers_;
  int prefill_chunk_;
  RunQueue queue_;
  StepBuilder builder_;
  std::vector<Part> parts_;
  std::vector<ScheduledRun*> ready_;
  std::vector<ScheduledRun*> caught_up_;
};

}  // namespace reasoning_core
