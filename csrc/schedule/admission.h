#pragma once

#include <cstdint>
#include <vector>

#include "cache/radix_tree.h"
#include "schedule/scheduled_run.h"

namespace reasoning_core {

// Admission control decides whether a run that fits in memory now should start, given that all the
// runs will grow. RunQueue consults it. This base class admits every run.
class Admission {
 public:
  virtual ~Admission() = default;
  // Returns whether `next` may start or resume beside the `running` runs, of which there is at
  // least one.
  virtual bool admits(const RankedRuns& /*running*/, const ScheduledRun& /*next*/) { return true; }
  // RunQueue calls this for each run that it removes.
  virtual void record_end(const ScheduledRun& /*ended*/) {}
};

// The engine's admission control, which is the Past-Future scheduler (arXiv 2507.10150) adapted to
// trees. It predicts each run's final length by drawing from the lengths of recent runs that
// produced more tokens than this run has so far. A run is admitted if the predicted peak of memory
// fits in `capacity` pages.
class Forecast final : public Admission {
 public:
  Forecast(const RadixTree& tree, std::int64_t capacity) : tree_(&tree), capacity_(capacity) {}

  bool admits(const RankedRuns& running, const ScheduledRun& next) override;
  void record_end(const ScheduledRun& ended) override;

 private:
  struct LengthPrediction {
    const ScheduledRun* run;
    int tokens_left;
    // The run's own parts will take this many slots at its end.
    int part_slots = 0;
  };

  // Predicts how many more tokens the run will produce.
  int tokens_left(const ScheduledRun& run) const;
  // Returns the slots of the parts that a run has to itself, if it has so many pages to itself.
  int own_part_slots(int pages) const { return tree_->part_sizes().slots_for(pages) - pages; }
  // Sets part_slots, and returns how many of them the run has yet to pin.
  int predict_parts(LengthPrediction& prediction) const;
  // Returns the most pages that the runs in predictions_ will need at once.
  std::int64_t peak(std::int64_t pages_now);

  const RadixTree* tree_;
  std::int64_t capacity_;
  // This ring buffer has the number of tokens that each recently ended run produced.
  std::vector<int> recent_;
  // This counts the lengths that have ever been recorded.
  std::size_t ends_ = 0;
  // This is a sorted copy of recent_, made when ends_ was sorted_ends_. A prune ends many runs at
  // once, so the copy is refreshed only when a forecast needs it.
  std::vector<int> sorted_;
  std::size_t sorted_ends_ = 0;
  std::vector<LengthPrediction> predictions_;
};

}  // namespace reasoning_core
