#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/forest.h"
#include "engine/mask_threads.h"

namespace reasoning_core {

// A run's Supervisor only gives verdicts on its tokens, and this class carries them out. The caller
// has the engine's mutex.
//
// A sample that is turned down is drawn again in the next step, from a row that writes no KV. So a
// draft or a fork can never carry a run past the token at which a governor fires.
class GovernorRunner {
 public:
  GovernorRunner(Forest& forest, const Scheduler& scheduler, MaskThreads& masks,
                 std::optional<LoadPolicy> load_policy, int context_length);

  // Adds the taps that the run's value heads need from this row.
  static void add_taps(const SamplingRun& run, Step& step, int row);

  // Gives the run the token that was drawn for it, or does what its governors say instead. Returns
  // true if the run took the token.
  bool offer(SamplingRun& run, SampleResult& drawn, std::span<const std::vector<float>> hidden);

 private:
  void accept(SamplingRun& run, SampleResult& drawn);
  bool admits(SamplingRun& run, Token drawn, std::span<const std::vector<float>> hidden);
  Situation situation_of(const SamplingRun& run) const;
  void start_probe(SamplingRun& run);
  void continue_probe(SamplingRun& run, const SampleResult& drawn);

  Forest* forest_;
  const Scheduler* scheduler_;
  MaskThreads* masks_;
  std::optional<LoadPolicy> load_policy_;
  int context_length_;
};

}  // namespace reasoning_core
