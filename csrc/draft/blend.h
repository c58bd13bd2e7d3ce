#pragma once

#include <cstdint>
#include <span>

#include "draft/odds.h"
#include "reasoning_core/results.h"

namespace reasoning_core::draft {

// Makes one set of chances from a draft model's likeliest tokens and the suffix drafter's guesses.
class Blend {
 public:
  struct Draw {
    const SamplingOptions* options;
    std::uint64_t noise_key;  // The one that the target will draw with.
    int depth;
  };

  Blend();

  // `top` has the likeliest first.
  Evidence rate(std::span<const TokenLogprob> top, const Draw& draw, const Evidence& suffix) const;
  void learn(const Evidence& evidence, Token actual) { odds_.learn(evidence, actual); }

 private:
  Odds odds_;
};

}  // namespace reasoning_core::draft
