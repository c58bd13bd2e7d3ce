#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "backend/step.h"

namespace reasoning_core {

// TokenCounts lists the distinct tokens of a path for the sampling penalties, with how often each
// occurs after the prompt. The repetition penalty applies to every listed token, and the presence
// and frequency penalties use the counts.
class TokenCounts {
 public:
  void add(Token token, bool after_prompt) {
    const auto [place, is_new] = places_.try_emplace(token, counts_.size());
    if (is_new) counts_.push_back({token, 0});
    if (after_prompt) ++counts_[place->second].after_prompt;
  }

  std::span<const TokenCount> counts() const { return counts_; }

 private:
  std::vector<TokenCount> counts_;
  // This maps each token to its index in counts_.
  std::unordered_map<Token, std::size_t> places_;
};

}  // namespace reasoning_core
