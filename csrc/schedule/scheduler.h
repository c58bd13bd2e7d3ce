#pragma once

#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "cache/radix_tree.h"
#include "schedule/sequence.h"
#include "schedule/step_builder.h"

namespace reasoning_core {

// Decides which sequences run and which rows each step computes.
//
// A sequence's rank is fixed when it arrives, and the running ones are always the best ranked. So
// the best of all runs to its end, and later arrivals can overtake a waiting one only for a
// bounded time. Running paths are pinned, and the pins never exceed the pool when a step is built,
// so a step always finds its slots.
class Scheduler {
 public:
  Scheduler(RadixTree& tree, int max_batch, int prefill_chunk);

  // The sequence's path must fit the pool, now and whenever a step is built.
  void add(Sequence* sequence, int priority);
  void remove(Sequence* sequence);
  bool idle() const { return running_.empty() && waiting_.empty(); }

  // Builds the next step, without samples. Its rows may be none.
  void schedule();
  Step& step() { return builder_.step(); }
  // Each sequence's come in position order.
  const std::vector<OutputRow>& outputs() const { return builder_.outputs(); }
  // Those that need nothing more once the step is done, unless they grow.
  const std::vector<Sequence*>& caught_up() const { return caught_up_; }

  std::vector<Sequence*> running() const { return {running_.begin(), running_.end()}; }
  void report(Stats& stats) const;

 private:
  struct ByRank {
    bool operator()(const Sequence* a, const Sequence* b) const { return a->rank < b->rank; }
  };

  bool fits(const Sequence& sequence) const;
  void admit();
  void suspend_last();
  void share_prefill_budget();
  bool serve(Sequence* sequence, int& budget);

  RadixTree* tree_;
  int max_batch_;
  int prefill_chunk_;
  StepBuilder builder_;
  std::set<Sequence*, ByRank> running_;
  std::set<Sequence*, ByRank> waiting_;
  std::vector<std::pair<int, Sequence*>> prefilling_;  // With the rows that each needs.
  std::vector<Sequence*> caught_up_;
  std::uint64_t arrivals_ = 0;
  std::int64_t steps_ = 0;
  std::int64_t suspensions_ = 0;
};

}  // namespace reasoning_core
