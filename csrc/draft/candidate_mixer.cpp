#include "draft/candidate_mixer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "backend/sampling.h"
#include "base/numeric.h"

namespace reasoning_core::draft {
namespace {

// A drafter's probability is turned into an indicator by the bin in which it falls.
constexpr std::array kBinEdges{0.01F, 0.03F, 0.08F, 0.15F, 0.25F, 0.4F,
                               0.55F, 0.7F,  0.85F, 0.95F, 0.99F};
constexpr int kBins = kBinEdges.size() + 1;
constexpr int kDepths = 3;

// Each kind of indicator has a range of the weights, which starts at one of these constants. A
// comment gives the shape of each range.
constexpr int kByModel = 0;                           // [is sampled][is the model's best][bin]
constexpr int kBySuffix = kByModel + 4 * kBins;       // [is also the model's][bin]
constexpr int kMissByDepth = kBySuffix + 2 * kBins;   // [depth]
constexpr int kMissByModel = kMissByDepth + kDepths;  // [bin of the model's best]
constexpr int kMissBias = kMissByModel + kBins;

int bin_of(float probability) {
  return static_cast<int>(std::ranges::upper_bound(kBinEdges, probability) - kBinEdges.begin());
}

// The initial weights roughly reproduce each drafter's own probabilities, with a small discount.
std::vector<float> first_weights() {
  std::vector<float> weights(kMissBias + 1);
  for (int indicator = 0; indicator < kMissByDepth; ++indicator) {
    const int bin = indicator % kBins;
    const float probability =
        ((bin == 0 ? 0 : kBinEdges[bin - 1]) + (bin == kBins - 1 ? 1 : kBinEdges[bin])) / 2;
    const float log_odds = std::log(probability / (1.05F - probability));
    if (indicator < kBySuffix) {
      weights[indicator] = std::max(log_odds, std::log(4 * probability));
    } else {
      weights[indicator] = indicator < kBySuffix + kBins ? log_odds - 1 : 2 * probability;
    }
  }
  return weights;
}

// Estimates how many of the tokens pass top_k, top_p and min_p. It is only an estimate, because
// `top` is not the whole distribution.
int count_after_filters(std::span<const TokenLogprob> top, const SamplingOptions& options) {
  const auto weight = [&](const TokenLogprob& one) {
    return std::exp((one.logprob - top.front().logprob) / options.temperature);
  };
  if (options.top_k > 0) top = top.first(std::min(options.top_k, count_of(top)));
  float total = 0;
  for (const TokenLogprob& one : top) total += weight(one);
  int count = 1;
  for (float heavier = 1; count < count_of(top); heavier += weight(top[count++])) {
    if (weight(top[count]) < options.min_p ||
        (options.top_p < 1 && heavier >= options.top_p * total))
      break;
  }
  return count;
}

// The target picks the token with the highest logit + temperature * Gumbel noise, and that noise is
// known. Once it is added to the draft model's logits, the only uncertainty is in the logits
// themselves, just as in greedy decoding.
std::vector<Candidate> with_noise(std::span<const TokenLogprob> top,
                                  const CandidateMixer::Draw& draw) {
  const float temperature = draw.options->temperature;
  const bool sampled = temperature >= kGreedyBelow;
  if (sampled) top = top.first(count_after_filters(top, *draw.options));
  double covered = 0;
  double peak = -HUGE_VAL;
  std::vector<double> scores;
  for (const auto [token, logprob] : top) {
    const double u = (noise_for(static_cast<std::uint32_t>(token), draw.noise_key) + 0.5) * 0x1p-31;
    scores.push_back(logprob - (sampled ? temperature * std::log(-std::log1p(-u)) : 0));
    peak = std::max(peak, scores.back());
    covered += std::exp(logprob);
  }
  double total = 0;
  for (double& score : scores) total += score = std::exp(score - peak);
  std::vector<Candidate> from_model(top.size());
  for (int i = 0; i < count_of(top); ++i) {
    from_model[i] = {top[i].token, static_cast<float>(covered * scores[i] / total)};
  }
  return from_model;
}

}  // namespace

CandidateMixer::CandidateMixer() : acceptance_(first_weights()) {}

Candidates CandidateMixer::mix(std::span<const TokenLogprob> top, const Draw& draw,
                               const Candidates& suffix) const {
  const std::vector<Candidate> from_model = with_noise(top, draw);
  const Candidate& model_best = *std::ranges::max_element(from_model, {}, &Candidate::probability);
  const int sampled = draw.options->temperature >= kGreedyBelow ? 2 : 0;
  Candidates candidates;
  for (const Candidate& candidate : from_model) {
    const int kind = sampled + (&candidate == &model_best ? 1 : 0);
    candidates.add(candidate.token, kByModel + kind * kBins + bin_of(candidate.probability));
  }
  for (const auto [token, probability] : suffix.items()) {
    const bool shared = candidates.find(token) != Candidates::kMostCandidates;
    if (probability >= kBinEdges.front())
      candidates.add(token, kBySuffix + (shared ? kBins : 0) + bin_of(probability));
  }
  candidates.add_miss_indicator(kMissByDepth + std::min(draw.depth, kDepths - 1));
  candidates.add_miss_indicator(kMissByModel + bin_of(model_best.probability));
  candidates.add_miss_indicator(kMissBias);
  acceptance_.predict(candidates);
  return candidates;
}

}  // namespace reasoning_core::draft
