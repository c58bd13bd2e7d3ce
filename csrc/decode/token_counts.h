#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "backend/step.h"

namespace reasoning_core {

// How often each token occurs on a path, for the penalties.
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
  std::unordered_map<Token, std::size_t> places_;
};

}  // namespace reasoning_core
