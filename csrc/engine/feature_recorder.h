#pragma once

#include <cstdint>
#include <vector>

#include "base/numeric.h"
#include "draft/speculator.h"
#include "schedule/scheduler.h"

namespace reasoning_core {

// Taps a step's rows for the hidden states that a drafting head reads, and puts them in the head's
// store. It does nothing in a step for which no head wants them. The caller has the engine's mutex.
class FeatureRecorder {
 public:
  FeatureRecorder(Scheduler& scheduler, draft::Speculator& speculator)
      : scheduler_(&scheduler), speculator_(&speculator) {}

  // Call this once the step has all its rows, and before anything else adds a tap.
  void add_taps() {
    path_hashes_.clear();
    if (!speculator_->wants_features(count_of(scheduler_->caught_up()))) return;
    speculator_->features()->add_taps(scheduler_->step());
    for (const Cursor path : scheduler_->builder().row_paths())
      path_hashes_.push_back(RadixTree::path_hash(path));
  }

  // Stores the features of the rows that the scheduler made, which are all but the drafts.
  void store_scheduled_rows(const StepResult& result) {
    for (int row = 0; row < count_of(path_hashes_); ++row)
      speculator_->features()->store(path_hashes_[row], result, row);
  }

  // Stores the features of a draft that was right. `path` ends with the draft's token.
  void store_draft_row(Cursor path, const StepResult& result, int row) {
    if (!path_hashes_.empty())
      speculator_->features()->store(RadixTree::path_hash(path), result, row);
  }

 private:
  Scheduler* scheduler_;
  draft::Speculator* speculator_;
  // Features are stored under the hash of the path that ends with their row. The hashes are taken
  // before the step runs, since a path may be pruned meanwhile.
  std::vector<std::uint64_t> path_hashes_;
};

}  // namespace reasoning_core
