#pragma once

#include <cstdint>
#include <vector>

#include "cache/radix_tree.h"
#include "schedule/scheduled_run.h"

namespace reasoning_core {

// Whether a run that fits today should start, given that all will grow. This one always hopes.
class Admission {
 public:
  virtual ~Admission() = default;
  // `running` is not empty.
  virtual bool admits(const Ranked& /*running*/, const ScheduledRun& /*next*/) { return true; }
  virtual void record_end(const ScheduledRun& /*ended*/) {}
};

// The Past-Future scheduler (arXiv 2507.10150), for trees. Each run is given a final length
// from the recent ones that exceed its own, and the coming peak must fit `capacity` pages.
class Forecast final : public Admission {
 public:
  Forecast(const RadixTree& tree, std::int64_t capacity) : tree_(&tree), capacity_(capacity) {}

  bool admits(const Ranked& running, const ScheduledRun& next) override;
  void record_end(const ScheduledRun& ended) override;

 private:
  struct Outlook {
    const ScheduledRun* run;
    int tokens_left;
  };

  int tokens_left(const ScheduledRun& run) const;
  std::int64_t peak(std::int64_t pages_now);

  const RadixTree* tree_;
  std::int64_t capacity_;
  std::vector<int> recent_;  // Tokens that each produced, as a ring.
  std::size_t ends_ = 0;
  // The same, as of `sorted_ends_`. A prune ends many at once, so it is made only when needed.
  std::vector<int> sorted_;
  std::size_t sorted_ends_ = 0;
  std::vector<Outlook> outlooks_;
};

}  // namespace reasoning_core
