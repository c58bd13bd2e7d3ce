#pragma once

#include "backend/cuda/kernels.h"
#include "backend/cuda/launch_queue.h"
#include "backend/cuda/share.h"
#include "model/spec.h"

namespace reasoning_core::cuda {

// Queues the kernels that choose a layer's experts and that combine their outputs, and owns the
// routes in between.
class Router {
 public:
  Router(const ModelSpec& spec, Share share, LaunchQueue& queue);

  void reserve(int rows);
  // The choices go to `experts`, as [row][choice], or to the router's own memory if that is null.
  void route(Rows<const float> logits, List<DeviceRow> step_rows, int rows, const RoutingSpec& spec,
             const float* bias, const float* scales, int* experts);
  // These two refer to the last call of route().
  const SortRoutes& routes() const { return routes_; }
  // Sums the shard's share of `columns`. With a `multiplier`, it adds a multiple of that to `out`.
  void combine(const std::array<RouteOutputs, kMostShards>& shards, std::ptrdiff_t stride,
               int columns, std::optional<float> multiplier, Rows<float> out) const;

 private:
  LaunchQueue* queue_;
  Share share_;
  int most_chosen_;
  SortRoutes routes_{};
  // Each of these has an entry for each route.
  DeviceMemory experts_, weights_, places_, ends_, tiles_;
};

}  // namespace reasoning_core::cuda
