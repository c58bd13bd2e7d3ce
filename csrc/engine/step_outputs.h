#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/draft_verifier.h"
#include "engine/feature_recorder.h"
#include "engine/forest.h"
#include "engine/governor_runner.h"
#include "engine/latency_meter.h"
#include "engine/sample_owner.h"
#include "model/final_norm.h"

namespace reasoning_core {

// The scheduler decides which rows a step has. This class asks the runs what they want from those
// rows, and hands each run its results afterwards. The caller has the engine's mutex.
class StepOutputs {
 public:
  StepOutputs(Scheduler& scheduler, Forest& forest, GovernorRunner& governors,
              DraftVerifier& drafts, FeatureRecorder& features, const FinalNorm& final_norm);

  // Adds samples, drafts and taps to the step that the scheduler has built.
  void request();
  void deliver(StepResult& result);
  // Ends the prefills and the queries that the step has served. Returns true if there were any.
  bool end_completed_runs();
  // Call this after every step, even one that failed.
  void end_step();

  const Latencies& latencies() const { return meter_.latencies(); }

 private:
  void add_sample(const OutputRow& output);
  void add_taps();
  std::span<std::vector<float>> hidden_states(int sample, StepResult& result) const;
  bool fail_without_token(int sample, const StepResult& result);
  void deliver_score(int sample, StepResult& result);
  bool deliver_tokens(int root, StepResult& result);

  Scheduler* scheduler_;
  Forest* forest_;
  GovernorRunner* governors_;
  DraftVerifier* drafts_;
  FeatureRecorder* features_;
  const FinalNorm* final_norm_;
  LatencyMeter meter_;

  std::vector<SampleOwner> owners_;  // [step.samples]
  // The samples start with this many that the runs asked for. The rest are those of drafts.
  int own_samples_ = 0;
  std::vector<std::shared_ptr<RunState>> completing_;
};

}  // namespace reasoning_core
