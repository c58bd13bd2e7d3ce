#pragma once

#include "engine/state.h"
#include "reasoning_core/results.h"

namespace reasoning_core {

// Times the stages of the jobs that sample. The caller has the engine's mutex.
class LatencyMeter {
 public:
  void note_start(Job& job, double now);
  // After each step in which the job had a sample, whether or not it took a token.
  void note_step(Job& job, double now);
  const Latencies& latencies() const { return latencies_; }

 private:
  Latencies latencies_;
};

}  // namespace reasoning_core
