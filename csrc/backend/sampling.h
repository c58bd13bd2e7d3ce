// The rules of sampling that every backend shares, so that equal logits give equal tokens.
#pragma once

#include <cstdint>
#include <limits>

#include "reasoning_core/results.h"

namespace reasoning_core {

constexpr float kGreedyBelow = 1e-6F;
// A logit this far below the peak has no weight. The bound keeps -infinity out of an entropy.
constexpr float kWidestGap = 128;
constexpr float kSmallestWeight = std::numeric_limits<float>::min();

inline bool ranks_before(const TokenLogprob& a, const TokenLogprob& b) {
  return a.logprob != b.logprob ? a.logprob > b.logprob : a.token < b.token;
}

// 31 random bits for a token, or for a vector of them. Each round is MurmurHash3's finaliser.
// It is static for the sake of the CPU's kernels, which may share no code.
template <class Words>
static constexpr Words noise_for(Words tokens, std::uint64_t key) {
  const auto scramble = [](Words x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
  };
  return scramble(scramble(tokens ^ static_cast<std::uint32_t>(key)) +
                  static_cast<std::uint32_t>(key >> 32)) >>
         1;
}

// The logit of a token that the path holds, `count` times after the prompt.
template <class Options>
constexpr float penalised(float logit, int count, const Options& options) {
  logit = logit > 0 ? logit / options.repetition_penalty : logit * options.repetition_penalty;
  if (count == 0) return logit;
  return logit - (options.presence_penalty + options.frequency_penalty * static_cast<float>(count));
}

}  // namespace reasoning_core
