#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/forest.h"
#include "engine/mask_threads.h"

namespace reasoning_core {

// Does what the governors of sampling jobs say. The caller has the engine's mutex.
//
// A sample that they turn down is drawn again in the next step, from a row that writes no KV. So a
// draft or a fork can never carry a run past the token at which a governor fires.
class Governing {
 public:
  Governing(Forest& forest, const Scheduler& scheduler, MaskThreads& masks,
            std::optional<LoadPolicy> load_policy, int context_length);

  // The sample that a job on a probe asks for.
  static Sample describe_probe(const Job& job);
  // Adds the taps that the job's value heads need of a row with this token.
  static void add_taps(const Job& job, Step& step, int row);

  // Gives the job the token that was drawn for it, or does what its governors say instead. True if
  // the job took it.
  bool offer(Job& job, SampleResult& drawn, std::span<const std::vector<float>> hidden);

 private:
  void accept(Job& job, SampleResult& drawn);
  bool admits(Job& job, Token drawn, std::span<const std::vector<float>> hidden);
  Situation situation_of(const Job& job) const;
  void start_probe(Job& job);
  void continue_probe(Job& job, Token token);

  Forest* forest_;
  const Scheduler* scheduler_;
  MaskThreads* masks_;
  std::optional<LoadPolicy> load_policy_;
  int context_length_;
};

}  // namespace reasoning_core
