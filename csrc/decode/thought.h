#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "reasoning_core/results.h"

namespace reasoning_core {

// Why thinking was cut short.
struct Cause {
  ThinkingEnd end = ThinkingEnd::kRequested;
  std::optional<GovernorKind> governor{};
};

// What was done to a run before one of its tokens. With the tokens, these are enough to make its
// Thought again.
struct Intervention {
  enum class Kind : std::uint8_t { kLanding, kWait, kProbe, kAbandonedProbe, kConstraint };

  Kind kind = Kind::kLanding;
  Cause cause{};                // Of a landing.
  std::vector<Token> tokens{};  // To feed from here on.
  std::uint64_t answer = 0;     // A probe's, hashed. 0 if it gave none.
  int probe_tokens = 0;
  int at = 0;              // Among the node's own tokens.
  int wrap_up_tokens = 0;  // A landing's first so many tokens come before its marker.
  int earlier_tokens = 0;  // A constraint covers so many tokens before it, too.
};

// Where a path stands in its turn. Children inherit it.
struct Thought {
  bool owes_tokens() const { return feed != nullptr; }
  bool is_landing() const { return feed && feed->kind == Intervention::Kind::kLanding; }
  Token owed_token() const { return feed->tokens[fed]; }

  int tokens = 0;               // Of thinking, and not given.
  int stretch = 0;              // The tokens since the phase last changed, without given ones.
  std::optional<Cause> landed;  // Thinking that the model opens again is closed again.
  int landings = 0;
  bool owes_answer = false;          // Only white space has followed its thought.
  std::optional<Token> turn_opener;  // The special token that began this turn, if one did.
  std::shared_ptr<const Intervention> feed;
  int fed = 0;

  // The model's last so many tokens are white space or a part of the opener, at a start.
  int undecided = 0;
  // The tokens since a constraint took the answer over. No marker is looked for in them.
  std::optional<int> constrained;

  int probed_at = 0;  // `tokens`, then.
  std::uint64_t answer = 0;
  int agreeing = 0;  // Probes in a row that gave it.

  // The last of `tokens`, which lie wholly in what may become the closing marker.
  int marker_tokens = 0;
  std::size_t marker_bytes = 0;
};

}  // namespace reasoning_core
