#pragma once

#include <span>
#include <vector>

#include "backend/cpu/buffer.h"
#include "base/thread_pool.h"
#include "model/routing.h"

namespace reasoning_core::cpu {

// Where one layer sends a step's rows. A route is one row's choice of one expert. Routes are sorted
// by expert and then by row, and a route's "place" is its index in that order.
struct Routes {
  int rows = 0;
  // Each row has this many routes.
  int chosen = 0;
  // These three are [row][choice], from the best choice to the worst.
  std::vector<int> experts;
  std::vector<float> weights;
  std::vector<int> places;
  // This has the place of each expert's first route, and then the number of routes.
  std::vector<int> starts;
  std::vector<int> row_at;  // [place]
};

// Chooses experts as a RoutingSpec says.
class Router {
 public:
  explicit Router(ThreadPool& pool) : pool_(&pool) {}

  // `bias` and `scales` are empty if the model has no selection bias, or no scale for each expert.
  void route(const Buffer& logits, int rows, const RoutingSpec& spec, std::span<const float> bias,
             std::span<const float> scales);
  const Routes& routes() const { return routes_; }

 private:
  void sort_by_expert(int experts);

  ThreadPool* pool_;
  Routes routes_;
  std::vector<int> next_place_;  // [expert]
};

}  // namespace reasoning_core::cpu
