#pragma once

#include <memory>

#include "engine/sampling_run.h"

namespace reasoning_core {

// Says which run one of a step's samples is for, and which of the step's taps go with the sample.
struct SampleOwner {
  // The run may end during the step, but what the step points to must stay.
  std::shared_ptr<RunState> run;
  // This is the same run if the sample draws its next token. It is null if the sample scores one.
  SamplingRun* drawing = nullptr;
  int first_tap = 0;
  int taps = 0;
};

}  // namespace reasoning_core
