#pragma once

#include "backend/step_plan.h"

namespace reasoning_core {

// A network is a model's loaded weights and its forward pass. It can be replaced by another of the
// same shape, while the device keeps its pool.
class Network {
 public:
  virtual ~Network() = default;
  // Makes room in the network's own buffers for a step with so many rows.
  virtual void reserve(int rows, int sampled_rows) = 0;
  virtual void forward(const StepPlan& plan) = 0;
};

}  // namespace reasoning_core
