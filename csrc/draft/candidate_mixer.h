#pragma once

#include <cstdint>
#include <span>

#include "draft/acceptance_model.h"
#include "reasoning_core/results.h"

namespace reasoning_core::draft {

// Makes one set of chances from a draft model's likeliest tokens and the suffix drafter's guesses.
class CandidateMixer {
 public:
  struct Draw {
    const SamplingOptions* options;
    std::uint64_t noise_key;  // The one that the target will draw with.
    int depth;
  };

  CandidateMixer();

  // `top` has the likeliest first.
  Candidates rate(std::span<const TokenLogprob> top, const Draw& draw,
                  const Candidates& suffix) const;
  void learn(const Candidates& candidates, Token actual) { acceptance_.learn(candidates, actual); }

 private:
  AcceptanceModel acceptance_;
};

}  // namespace reasoning_core::draft
