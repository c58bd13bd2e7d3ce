#include "draft/candidate_mixer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "backend/sampling.h"
#include "base/numeric.h"

namespace reasoning_core::draft {
namespace {

constexpr std::array kEdges{0.01F, 0.03F, 0.08F, 0.15F, 0.25F, 0.4F,
                            0.55F, 0.7F,  0.85F, 0.95F, 0.99F};
constexpr int kBands = kEdges.size() + 1;
constexpr int kDepths = 3;

// Where each kind of clue starts.
constexpr int kByModel = 0;                             // [sampled][its favourite][band]
constexpr int kBySuffix = kByModel + 4 * kBands;        // [the model has it too][band]
constexpr int kDoubtByDepth = kBySuffix + 2 * kBands;   // [depth]
constexpr int kDoubtByModel = kDoubtByDepth + kDepths;  // [band of its favourite]
constexpr int kMixedDoubt = kDoubtByModel + kBands;

int band_of(float chance) {
  return static_cast<int>(std::ranges::upper_bound(kEdges, chance) - kEdges.begin());
}

// Both drafters are taken at their word at first, but for a little doubt.
std::vector<float> first_weights() {
  std::vector<float> weights(kMixedDoubt + 1);
  for (int clue = 0; clue < kDoubtByDepth; ++clue) {
    const int band = clue % kBands;
    const float chance =
        ((band == 0 ? 0 : kEdges[band - 1]) + (band == kBands - 1 ? 1 : kEdges[band])) / 2;
    const float log_odds = std::log(chance / (1.05F - chance));
    if (clue < kBySuffix) {
      weights[clue] = std::max(log_odds, std::log(4 * chance));
    } else {
      weights[clue] = clue < kBySuffix + kBands ? log_odds - 1 : 2 * chance;
    }
  }
  return weights;
}

// How many of the tokens the filters would let through, as far as these few can tell.
int survivors(std::span<const TokenLogprob> top, const SamplingOptions& options) {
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

// The target's token has the highest logit + temperature * Gumbel noise, and the noise is known. So
// what is left is the doubt about the logits, just as when it is greedy.
std::vector<Guess> with_noise(std::span<const TokenLogprob> top, const CandidateMixer::Draw& draw) {
  const float temperature = draw.options->temperature;
  const bool sampled = temperature >= kGreedyBelow;
  if (sampled) top = top.first(survivors(top, *draw.options));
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
  std::vector<Guess> guesses(top.size());
  for (int i = 0; i < count_of(top); ++i) {
    guesses[i] = {top[i].token, static_cast<float>(covered * scores[i] / total)};
  }
  return guesses;
}

}  // namespace

CandidateMixer::CandidateMixer() : acceptance_(first_weights()) {}

Candidates CandidateMixer::rate(std::span<const TokenLogprob> top, const Draw& draw,
                                const Candidates& suffix) const {
  const std::vector<Guess> guesses = with_noise(top, draw);
  const Guess& favourite = *std::ranges::max_element(guesses, {}, &Guess::chance);
  const int sampled = draw.options->temperature >= kGreedyBelow ? 2 : 0;
  Candidates candidates;
  for (const Guess& guess : guesses) {
    const int kind = sampled + (&guess == &favourite ? 1 : 0);
    candidates.add(guess.token, kByModel + kind * kBands + band_of(guess.chance));
  }
  for (const auto [token, chance] : suffix.guesses()) {
    const bool shared = candidates.find(token) != Candidates::kMostGuesses;
    if (chance >= kEdges.front())
      candidates.add(token, kBySuffix + (shared ? kBands : 0) + band_of(chance));
  }
  candidates.add_doubt(kDoubtByDepth + std::min(draw.depth, kDepths - 1));
  candidates.add_doubt(kDoubtByModel + band_of(favourite.chance));
  candidates.add_doubt(kMixedDoubt);
  acceptance_.rate(candidates);
  return candidates;
}

}  // namespace reasoning_core::draft
