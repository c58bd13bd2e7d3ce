#include "backend/cuda/router.h"

#include <algorithm>

namespace reasoning_core::cuda {

Router::Router(const ModelSpec& spec, Share share, LaunchQueue& queue)
    : queue_(&queue), share_(share), most_chosen_(spec.most_chosen()) {}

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
  const int most_tiles = std::min(routes, share_.size_of(spec.experts) + routes / tile_rows);
  routes_ = {.rows = step_rows,
             .experts = experts,
             .places = places_.data<int>(),
             .ends = ends_.data<RouteEnds>(),
             .tiles = tiles_.data<RowTile>(),
             .routes = routes,
             .chosen = spec.chosen,
             .expert_count = share_.size_of(spec.experts),
             .first_expert = share_.first_of(spec.experts),
             .tile_rows = tile_rows,
             .tile_count = most_tiles};
  queue_->add(launch_of(routes_));
}

void Router::combine(const std::array<RouteOutputs, kMostShards>& shards, std::ptrdiff_t stride,
                     int columns, std::optional<float> multiplier, Rows<float> out) const {
  queue_->add(launch_of(CombineRoutes{.shards = shards,
                                      .stride = stride,
                                      .step_rows = routes_.rows,
                                      .experts = routes_.experts,
                                      .weights = weights_.data<float>(),
                                      .out = out,
                                      .rows = routes_.routes / routes_.chosen,
                                      .chosen = routes_.chosen,
                                      .experts_in_shard = routes_.expert_count,
                                      .first_column = share_.first_of(columns),
                                      .size = share_.size_of(columns),
                                      .adds = multiplier ? 1 : 0,
                                      .multiplier = multiplier.value_or(1)}));
}

}  // namespace reasoning_core::cuda
