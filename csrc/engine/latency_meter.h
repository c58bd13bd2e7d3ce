#pragma once

#include "engine/sampling_run.h"
#include "reasoning_core/results.h"

namespace reasoning_core {

// Times the stages of the runs that sample. The caller has the engine's mutex.
class LatencyMeter {
 public:
  void note_start(SamplingRun& run, double now);
  // Call this after each step that drew for the run, whether or not the run took the token.
  void note_step(SamplingRun& run, double now);
  const Latencies& latencies() const { return latencies_; }

 private:
  Latencies latencies_;
};

}  // namespace reasoning_core
