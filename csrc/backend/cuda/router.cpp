#include "backend/cuda/router.h"

#include <algorithm>

namespace reasoning_core::cuda {

Router::Router(const ModelSpec& spec, LaunchQueue& queue)
    : queue_(&queue), most_chosen_(spec.most_chosen()) {}

void Router::reserve(int rows) {
  const std::size_t routes = std::size_t{1} * rows * most_chosen_;
  experts_.grow_to(routes * sizeof(int));
  weights_.grow_to(routes * sizeof(float));
  places_.grow_to(routes * sizeof(int));
  ends_.grow_to(routes * sizeof(RouteEnds));
  tiles_.grow_to(routes * sizeof(RowTile));
}

void Router::route(Rows<const float> logits, List<DeviceRow> step_rows, int rows,
                   const RoutingSpec& spec, const float* bias, const float* scales, int* experts) {
  rows = queue_->cover(rows);
  if (!experts) experts = experts_.data<int>();
  queue_->add(launch_of(ChooseExperts{.logits = logits,
                                      .bias = bias,
                                      .scales = scales,
                                      .experts = experts,
                                      .weights = weights_.data<float>(),
                                      .rows = rows,
                                      .expert_count = spec.experts,
                                      .chosen = spec.chosen,
                                      .groups = spec.groups,
                                      .kept_groups = spec.kept_groups,
                                      .scoring = spec.scoring,
                                      .normalise = spec.normalise ? 1 : 0,
                                      .scale = spec.scale}));
  const int routes = rows * spec.chosen;
  const int tile_rows = routes <= kSmallTileRows * spec.experts ? kSmallTileRows : kLargeTileRows;
  // Only an expert's last tile is not full, and no tile is empty.
  const int most_tiles = std::min(routes, spec.experts + routes / tile_rows);
  routes_ = {.rows = step_rows,
             .experts = experts,
             .places = places_.data<int>(),
             .ends = ends_.data<RouteEnds>(),
             .tiles = tiles_.data<RowTile>(),
             .routes = routes,
             .chosen = spec.chosen,
             .expert_count = spec.experts,
             .tile_rows = tile_rows,
             .tile_count = most_tiles};
  queue_->add(launch_of(routes_));
}

void Router::combine(Rows<const float> outputs, int size, float multiplier, Rows<float> out) const {
  queue_->add(launch_of(CombineRoutes{.outputs = outputs,
                                      .places = routes_.places,
                                      .weights = weights_.data<float>(),
                                      .out = out,
                                      .rows = routes_.routes / routes_.chosen,
                                      .chosen = routes_.chosen,
                                      .size = size,
                                      .multiplier = multiplier}));
}

}  // namespace reasoning_core::cuda
