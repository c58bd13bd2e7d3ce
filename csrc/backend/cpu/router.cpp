#include "backend/cpu/router.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

namespace reasoning_core::cpu {
namespace {

constexpr float kRuledOut = -std::numeric_limits<float>::infinity();
// With fewer scores than this, routing takes less time than sharing it out.
constexpr int kLeastScoresToShare = 512;

void score(const float* logits, RoutingSpec::Scoring scoring, std::span<float> scores) {
  const int count = count_of(scores);
  if (scoring == RoutingSpec::Scoring::kSigmoid) {
    for (int i = 0; i < count; ++i) scores[i] = 1 / (1 + std::exp(-logits[i]));
    return;
  }
  const float peak = *std::max_element(logits, logits + count);
  float total = 0;
  for (int i = 0; i < count; ++i) total += scores[i] = std::exp(logits[i] - peak);
  for (float& one : scores) one /= total;
}

// Returns the index of the best merit, or the lowest of several, and rules it out.
int take_best(std::span<float> merits) {
  const auto best = std::ranges::max_element(merits);
  *best = kRuledOut;
  return static_cast<int>(best - merits.begin());
}

float sum_of_best_two(std::span<const float> merits) {
  float best = kRuledOut;
  float second = kRuledOut;
  for (const float merit : merits) {
    second = std::max(second, std::min(best, merit));
    best = std::max(best, merit);
  }
  return best + second;
}

void keep_best_groups(const RoutingSpec& spec, std::span<float> merits) {
  const std::size_t size = spec.experts / spec.groups;
  std::array<float, kMaxExperts> memory;
  const std::span<float> worth = std::span(memory).first(spec.groups);
  for (int group = 0; group < spec.groups; ++group)
    worth[group] = sum_of_best_two(merits.subspan(group * size, size));
  for (int kept = 0; kept < spec.kept_groups; ++kept) take_best(worth);
  for (int group = 0; group < spec.groups; ++group) {
    if (worth[group] != kRuledOut) std::ranges::fill(merits.subspan(group * size, size), kRuledOut);
  }
}

void choose(const float* logits, const RoutingSpec& spec, std::span<const float> bias, int* experts,
            float* weights) {
  std::array<float, kMaxExperts> scores;
  std::array<float, kMaxExperts> memory;
  const std::span<float> merits = std::span(memory).first(spec.experts);
  score(logits, spec.scoring, std::span(scores).first(spec.experts));
  for (int i = 0; i < spec.experts; ++i)
    merits[i] = merit_of(scores[i] + (bias.empty() ? 0 : bias[i]));
  if (spec.kept_groups < spec.groups) keep_best_groups(spec, merits);
  float total = 0;
  for (int i = 0; i < spec.chosen; ++i) {
    experts[i] = take_best(merits);
    total += weights[i] = scores[experts[i]];
  }
  const float factor = spec.normalise ? spec.scale / (total + kLeastRoutingTotal) : spec.scale;
  for (int i = 0; i < spec.chosen; ++i) weights[i] *= factor;
}

}  // namespace

void Router::route(const Buffer& logits, int rows, const RoutingSpec& spec,
                   std::span<const float> bias, std::span<const float> scales) {
  routes_.rows = rows;
  routes_.chosen = spec.chosen;
  routes_.experts.resize(std::size_t{1} * rows * spec.chosen);
  routes_.weights.resize(routes_.experts.size());
  pool_->run_if(rows * spec.experts >= kLeastScoresToShare, rows, [&](int row, int /*thread*/) {
    const int first = row * spec.chosen;
    choose(logits.row(row), spec, bias, &routes_.experts[first], &routes_.weights[first]);
  });
  for (std::size_t route = 0; !scales.empty() && route < routes_.weights.size(); ++route)
    routes_.weights[route] *= scales[routes_.experts[route]];
  sort_by_expert(spec.experts);
}

void Router::sort_by_expert(int experts) {
  routes_.starts.assign(experts + 1, 0);
  for (const int expert : routes_.experts) ++routes_.starts[expert + 1];
  std::partial_sum(routes_.starts.begin(), routes_.starts.end(), routes_.starts.begin());
  next_place_ = routes_.starts;
  routes_.places.resize(routes_.experts.size());
  routes_.row_at.resize(routes_.experts.size());
  for (int route = 0; route < count_of(routes_.experts); ++route) {
    const int place = routes_.places[route] = next_place_[routes_.experts[route]]++;
    routes_.row_at[place] = route / routes_.chosen;
  }
}

}  // namespace reasoning_core::cpu
