// The runs that compute the KV of given tokens, and need no output from the model.
#pragma once

#include <optional>

#include "engine/run_state.h"
#include "tiers/remote_tier.h"

namespace reasoning_core {

// Computes a tree's prompt or an appended text, and gives the node that holds it.
struct PrefillRun final : RunState {
  bool ends_once_computed() override { return true; }
  bool gives_node() const override { return true; }
};

// Computes a prompt for other engines, and ends once the remote store has taken or refused it.
class PublishRun final : public RunState {
 public:
  explicit PublishRun(RemoteTier& remote) : remote_(&remote), started_at_(remote.now()) {}

  bool ends_once_computed() override {
    const std::optional<int> tokens = remote_->published(cursor, started_at_);
    published_tokens_ = tokens.value_or(0);
    return tokens.has_value();
  }
  bool leaves_pages_cached() const override { return true; }

  // Returns how many of the prompt's tokens the store had when the run ended.
  int published_tokens() const { return published_tokens_; }
  // The released C and C++ APIs document the count as this run's one value too.
  std::vector<float> values() const override { return {static_cast<float>(published_tokens_)}; }

 private:
  RemoteTier* remote_;
  // A page counts as published only if the store has had it since this time.
  double started_at_;
  int published_tokens_ = 0;
};

}  // namespace reasoning_core
