// These structs hold the thinking state of a path, and the record of what the engine did to a run
// besides sampling. Both are parts of a Trace.
//
// To "feed" a token is to force it in place of sampling. A "landing" closes a thought by feeding a
// wrap-up and the closing marker. A "probe" is a detour that asks the model for its answer so far.
// "Given" tokens are those of a prompt or an append.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "reasoning_core/results.h"

namespace reasoning_core {

// A Cause says why a thought was cut short, and which governor did it, if any.
struct Cause {
  ThinkingEnd end = ThinkingEnd::kRequested;
  std::optional<GovernorKind> governor{};
};

// An Intervention records something that the engine did to a run just before one of its tokens. A
// node's tokens and interventions together are enough to rebuild its Thought, which is how
// Node::at() and saved trees work.
struct Intervention {
  // kLanding         feeds `tokens` to close the thought.
  // kFeed            feeds `tokens`, to keep a thought going until its minimum length, or as the
  //                  header of a constrained answer.
  // kProbe           records the result of a probe.
  // kAbandonedProbe  records a probe that was interrupted, whose answer does not count.
  // kConstraint      records that a constraint applies to the answer from here on.
  enum class Kind : std::uint8_t { kLanding, kFeed, kProbe, kAbandonedProbe, kConstraint };

  Kind kind = Kind::kLanding;
  // Only a landing has a cause.
  Cause cause{};
  // These tokens are fed from this point on.
  std::vector<Token> tokens{};
  // This is the hash of a probe's answer, or 0 if the probe produced none.
  std::uint64_t answer = 0;
  // A probe decoded this many tokens.
  int probe_tokens = 0;
  // The intervention comes before the token with this index among the node's own tokens.
  int at = 0;
  // This many of a landing's `tokens` come before its closing marker.
  int wrap_up_tokens = 0;
  // A constraint also applies to this many tokens before the intervention.
  int earlier_tokens = 0;
};

// A Thought is the thinking state of a path within its current turn. A child inherits a copy of its
// parent's.
struct Thought {
  // Returns whether an intervention still has tokens to feed. If so, next_token_to_feed() returns
  // the next one.
  bool has_tokens_to_feed() const { return feed != nullptr; }
  bool is_landing() const { return feed && feed->kind == Intervention::Kind::kLanding; }
  Token next_token_to_feed() const { return feed->tokens[fed]; }

  // This counts the turn's thinking tokens, without given tokens, markers and landings.
  int tokens = 0;
  // This counts the tokens since the path last entered or left thinking, without given tokens.
  int stretch = 0;
  // This is the cause of the turn's latest landing, if it has had one. Thinking that the model
  // opens again after a landing is closed again.
  std::optional<Cause> landed;
  int landings = 0;
  // This is true while only white space has followed the end of the thought.
  bool owes_answer = false;
  // This is the special token that began the turn, if one did.
  std::optional<Token> turn_opener;
  // `feed` is the intervention whose tokens are being fed, or null, and `fed` counts those that
  // have been fed so far.
  std::shared_ptr<const Intervention> feed;
  int fed = 0;

  // This counts the model's latest tokens that leave it undecided whether a thought will open. They
  // are white space or part of the opening marker, at a place where that marker would count.
  int undecided = 0;
  // This counts the tokens that a constraint has applied to, and is unset until one takes over the
  // answer. No marker is looked for in those tokens.
  std::optional<int> constrained;

  // This is the value that `tokens` had at the last probe.
  int probed_at = 0;
  // `answer` is the hash of the last probe's answer, and `agreeing` counts the probes in a row that
  // returned it.
  std::uint64_t answer = 0;
  int agreeing = 0;

  // The last `marker_tokens` of the thinking tokens lie wholly in text that may yet become the
  // closing marker, and have `marker_bytes` bytes. They are subtracted from `tokens` if the marker
  // is completed.
  int marker_tokens = 0;
  std::size_t marker_bytes = 0;
};

}  // namespace reasoning_core
