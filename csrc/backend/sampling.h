// The rules of sampling that every backend shares, so that equal logits give equal tokens.
#pragma once

#include <cstdint>
#include <limits>

#include "reasoning_core/results.h"

namespace reasoning_core {

// The numeric sampling options alone, as plain data that can be copied to a GPU.
struct SamplingNumbers {
#define RC_FIELD(type, name, ...) type name;
  RC_SAMPLING_NUMBERS(RC_FIELD)
#undef RC_FIELD
};

inline SamplingNumbers numbers_of(const SamplingOptions& options) {
#define RC_COPY(type, name, ...) .name = options.name,
  return {RC_SAMPLING_NUMBERS(RC_COPY)};
#undef RC_COPY
}

// A temperature below this takes the likeliest token.
constexpr float kGreedyBelow = 1e-6F;
// A logit this far below the peak has no weight. The bound keeps -infinity out of an entropy.
constexpr float kWidestGap = 128;
constexpr float kSmallestWeight = std::numeric_limits<float>::min();

inline bool ranks_before(const TokenLogprob& a, const TokenLogprob& b) {
  return a.logprob != b.logprob ? a.logprob > b.logprob : a.token < b.token;
}

// Returns 31 random bits for a token, or for a vector of them. Each round is MurmurHash3's
// finaliser. The function is static for the sake of the CPU's kernels, which may share no code.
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

// Returns the least weight in top_p's nucleus, by bisection. A weight is in the nucleus if
// `weight_from` the next float is below `nucleus`. The weight `inside` is known to be there, and
// none below `floor` counts. Positive floats are ordered as their bits are.
template <class WeightFrom>
constexpr float nucleus_floor(float floor, float inside, float nucleus,
                              const WeightFrom& weight_from) {
  auto low = __builtin_bit_cast(std::uint32_t, floor);
  auto high = __builtin_bit_cast(std::uint32_t, inside);
  while (low < high) {
    const std::uint32_t middle = low + (high - low) / 2;
    if (weight_from(__builtin_bit_cast(float, middle + 1)) < nucleus) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return __builtin_bit_cast(float, high);
}

// Returns the logit of a token that is on the path, and occurs `count` times after the prompt.
template <class Options>
constexpr float penalised(float logit, int count, const Options& options) {
  logit = logit > 0 ? logit / options.repetition_penalty : logit * options.repetition_penalty;
  if (count == 0) return logit;
  return logit - (options.presence_penalty + options.frequency_penalty * static_cast<float>(count));
}

}  // namespace reasoning_core
