// The kernels that send rows to experts and bring the results back. The routes never leave the GPU.
#include "backend/cuda/kernels/common.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kThreads = 256;

// In the next four functions one warp serves one row, and lane l writes the elements l, l + 32 and
// so on of each array.
RC_DEVICE void score(const ChooseExperts& job, float* scores) {
  const float* logits = job.logits[block_index()];
  const int count = job.expert_count;
  if (job.scoring == RoutingSpec::Scoring::kSigmoid) {
    for (int i = lane_index(); i < count; i += kWarpLanes)
      scores[i] = 1 / (1 + fast_exp2(logits[i] * -kLog2E));
    return;
  }
  float peak = -kInfinity;
  for (int i = lane_index(); i < count; i += kWarpLanes) peak = fmaxf(peak, logits[i]);
  peak = reduce_lanes(peak, Max{});
  float total = 0;
  for (int i = lane_index(); i < count; i += kWarpLanes)
    total += scores[i] = fast_exp2((logits[i] - peak) * kLog2E);
  total = reduce_lanes(total, Sum{});
  for (int i = lane_index(); i < count; i += kWarpLanes) scores[i] /= total;
}

// Returns the index of the best merit, or the lowest of several, and rules it out.
RC_DEVICE int take_best(float* merits, int count) {
  Rank best = 0;
  for (int i = lane_index(); i < count; i += kWarpLanes) best = Max{}(best, rank_of(merits[i], i));
  const int index = id_of(reduce_lanes(best, Max{}));
  if (index % kWarpLanes == lane_index()) merits[index] = -kInfinity;
  return index;
}

RC_DEVICE void keep_best_groups(const ChooseExperts& job, float* merits, float* worth) {
  const int size = job.expert_count / job.groups;
  for (int group = lane_index(); group < job.groups; group += kWarpLanes) {
    float best = -kInfinity;
    float second = -kInfinity;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = fmaxf(second, fminf(best, merits[i]));
      best = fmaxf(best, merits[i]);
    }
    worth[group] = best + second;
  }
  for (int kept = 0; kept < job.kept_groups; ++kept) take_best(worth, job.groups);
  sync_block();
  for (int i = lane_index(); i < job.expert_count; i += kWarpLanes) {
    if (worth[i / size] != -kInfinity) merits[i] = -kInfinity;
  }
}

// Shared memory holds the scores, the merits and the groups' worth.
__global__ void __launch_bounds__(kWarpLanes) choose_experts_kernel(const ChooseExperts job) {
  follow_earlier_kernels();
  auto* scores = reinterpret_cast<float*>(shared_memory());
  float* merits = scores + job.expert_count;
  score(job, scores);
  for (int i = lane_index(); i < job.expert_count; i += kWarpLanes)
    merits[i] = merit_of(scores[i] + (job.bias ? job.bias[i] : 0));
  sync_block();
  if (job.kept_groups < job.groups) keep_best_groups(job, merits, merits + job.expert_count);
  int* experts = job.experts + block_index() * job.chosen;
  float total = 0;
  for (int i = 0; i < job.chosen; ++i) {
    const int expert = take_best(merits, job.expert_count);
    total += scores[expert];
    if (i % kWarpLanes == lane_index()) experts[i] = expert;
  }
  const float factor = job.normalise != 0 ? job.scale / (total + kLeastRoutingTotal) : job.scale;
  for (int i = lane_index(); i < job.chosen; i += kWarpLanes)
    job.weights[block_index() * job.chosen + i] =
        scores[experts[i]] * factor * (job.scales ? job.scales[experts[i]] : 1);
}

// Writes an expert's tiles, and returns the place of its first route.
RC_DEVICE int lay_out_expert(const SortRoutes& job, const int* counts, int expert) {
  int start = 0;
  int tile = 0;
  for (int before = 0; before < expert; ++before) {
    start += counts[before];
    tile += ceil_div(counts[before], job.tile_rows);
  }
  for (int done = 0; done < counts[expert]; done += job.tile_rows)
    job.tiles[tile++] = {expert, start + done, std::min(job.tile_rows, counts[expert] - done)};
  return start;
}

// This is a counting sort in one block. Shared memory holds each expert's count and then its start.
__global__ void __launch_bounds__(kThreads) sort_routes_kernel(const SortRoutes job) {
  follow_earlier_kernels();
  auto* counts = reinterpret_cast<int*>(shared_memory());
  int* starts = counts + job.expert_count;
  for (int i = thread_index(); i < job.expert_count; i += kThreads) counts[i] = 0;
  for (int i = thread_index(); i < job.tile_count; i += kThreads) job.tiles[i] = {0, 0, 0};
  for (int i = thread_index(); i < job.routes; i += kThreads) job.ends[i] = {0, -1};
  sync_block();
  const auto for_each_own_route = [&](const auto& body) {
    const int routes = std::min(job.routes, job.rows.size() * job.chosen);
    for (int route = thread_index(); route < routes; route += kThreads) {
      const int expert = job.experts[route] - job.first_expert;
      if (expert >= 0 && expert < job.expert_count) body(route, expert);
    }
  };
  for_each_own_route(
      [&](int route, int expert) { job.places[route] = atomic_increment(&counts[expert]); });
  sync_block();
  for (int i = thread_index(); i < job.expert_count; i += kThreads)
    starts[i] = lay_out_expert(job, counts, i);
  sync_block();
  for_each_own_route([&](int route, int expert) {
    job.places[route] += starts[expert];
    job.ends[job.places[route]] = {route / job.chosen, expert};
  });
}

__global__ void __launch_bounds__(kThreads)
    combine_routes_kernel(const RC_IN_PLACE CombineRoutes job) {
  follow_earlier_kernels();
  const int row = block_index() % job.rows;
  const int column = block_index() / job.rows * kThreads + thread_index();
  if (row >= job.step_rows.size() || column >= job.size) return;
  float sum = 0;
  for (int route = row * job.chosen; route < (row + 1) * job.chosen; ++route) {
    const RouteOutputs& outputs = job.shards[job.experts[route] / job.experts_in_shard];
    const float* output = outputs.rows + outputs.places[route] * job.stride;
    sum = fmaf(job.weights[route], output[job.first_column + column], sum);
  }
  if (job.adds != 0) {
    add_in_memory(job.out[row] + column, sum * job.multiplier);
  } else {
    job.out[row][column] = sum;
  }
}

}  // namespace

Launch launch_of(const ChooseExperts& job) {
  return {handle_of(choose_experts_kernel), job.rows, kWarpLanes,
          (2 * job.expert_count + job.groups) * int{sizeof(float)}, job};
}

Launch launch_of(const SortRoutes& job) {
  return {handle_of(sort_routes_kernel), 1, kThreads, 2 * job.expert_count * int{sizeof(int)}, job};
}

Launch launch_of(const CombineRoutes& job) {
  return {handle_of(combine_routes_kernel),
          job.rows * ceil_div(static_cast<int>(job.size), kThreads), kThreads, 0, job};
}

}  // namespace reasoning_core::cuda
