#pragma once

#include "backend/cuda/kernels.h"
#include "backend/cuda/launch_queue.h"
#include "model/spec.h"

namespace reasoning_core::cuda {

// Queues the kernels that choose a layer's experts and that combine their outputs, and owns the
// routes in between.
class Router {
 public:
  Router(const ModelSpec& spec, LaunchQueue& queue);

  void reserve(int rows);
  // The choices go to `experts`, as [row][choice], or to the router's own memory if that is null.
  void route(Rows<const float> logits, List<DeviceRow> step_rows, int rows, const RoutingSpec& spec,
             const float* bias, const float* scales, int* experts);
  // These two refer to the last call of route().
  const SortRoutes& routes() const { return routes_; }
  void combine(Rows<const float> outputs, int size, float multiplier, Rows<float> out) const;

 private:
  LaunchQueue* queue_;
  int most_chosen_;
  SortRoutes routes_{};
  // Each of these has an entry for each route.
  DeviceMemory experts_, weights_, places_, ends_, tiles_;
};

}  // namespace reasoning_core::cuda
