#pragma once

#include <cstdint>
#include <span>

#include "draft/acceptance_model.h"
#include "reasoning_core/results.h"

namespace reasoning_core::draft {

// Merges a draft model's most probable tokens with the suffix drafter's candidates for the same
// position, and gives them one set of acceptance probabilities. It learns how far to trust each
// drafter. The Speculator owns it.
class CandidateMixer {
 public:
  // Describes how the target model will sample the token.
  struct Draw {
    const SamplingOptions* options;
    // The target will derive its Gumbel noise from this key, so the noise is known in advance.
    std::uint64_t noise_key;
    // This is the depth in the DraftTree of the node that the token follows.
    int depth;
  };

  CandidateMixer();

  // `top` has the draft model's tokens, with the most probable first, and must not be empty.
  // `suffix` has the suffix drafter's candidates, and may be empty.
  Candidates mix(std::span<const TokenLogprob> top, const Draw& draw,
                 const Candidates& suffix) const;
  // Learns from the token that the target produced. `candidates` is a result of mix().
  void learn(const Candidates& candidates, Token actual) { acceptance_.learn(candidates, actual); }

 private:
  AcceptanceModel acceptance_;
};

}  // namespace reasoning_core::draft
