#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "decode/text_decoder.h"
#include "decode/thought.h"
#include "model/vocabulary.h"
#include "reasoning_core/results.h"

namespace reasoning_core {

// A Trace holds the tokens of one node or run, without those of its ancestors, with their text and
// log-probabilities. It also holds the decoding state at the end of those tokens, from which
// children start. A run adds to its trace as it samples, and a node's trace never changes.
//
// Tokens are "given" if they belong to a prompt or an append, and "fed" if a governor forced them
// in place of sampling.
struct Trace {
  // Returns a trace that starts at the end of this one and has no tokens of its own. This takes
  // constant time.
  Trace fork() const;
  // Returns the finished trace of a child that consists of the `given` tokens. `messages` becomes
  // the child's `history`.
  Trace followed_by(std::span<const Token> given, const Vocabulary& vocabulary,
                    int messages = 0) const;
  // Returns the finished trace of a sibling that has the first `count` of this trace's tokens.
  // `parent` is the trace of their parent.
  Trace prefix(const Trace& parent, int count, const Vocabulary& vocabulary) const;

  // Changes the thinking markers of a fork that has no tokens yet. `thinking` says whether the path
  // ends inside a thought under the new markers.
  void switch_markers(std::shared_ptr<const Markers> markers, bool thinking);
  // Records an intervention, which takes effect before the next token.
  void intervene(Intervention intervention);
  // Applies those of another trace's `recorded` interventions that came just before this trace's
  // next token. Call it before each token when rebuilding that trace.
  void replay(std::span<const Intervention> recorded);
  // Adds a sampled token, or the next fed token if an intervention has tokens to feed.
  void add_sampled(Token token, float logprob, const Vocabulary& vocabulary);
  // Returns whether the next token may trigger a stop. A fed token may not, unless it is part of
  // the closing marker.
  bool next_may_stop() const;
  // Returns whether the thought has closed and no answer text has followed, so that the model may
  // not end its turn yet.
  bool must_answer() const { return thought.owes_answer && !text.thinking(); }

  Output output() const;
  // Returns what has been added since `position`, and advances `position`.
  Delta read(ReadPosition& position) const;

  // The fields of this group that Output also has mean the same as they do there.
  std::vector<Token> tokens;
  std::vector<float> logprobs;
  std::vector<int> weight_versions;
  RoutedExperts routed_experts, prompt_routed_experts;
  std::vector<std::vector<TokenLogprob>> top_logprobs, prompt_logprobs;
  // These lists have one value for each token, or are empty if signals are not recorded.
  std::vector<float> entropies, confidences;
  std::vector<int> forced_indices;
  TextDecoder text;
  Thought thought;
  // The seed is set if the tokens are sampled, and unset if they are given.
  std::optional<std::uint64_t> seed;
  std::optional<FinishReason> finish_reason;
  std::optional<ThinkingEnd> thinking_end;
  std::optional<GovernorKind> governor;
  Usage usage;
  // This is true for a prompt, and for given text that contains or follows the end of a turn.
  bool starts_turn = false;
  // This is true if the path's last token is an end-of-sequence token.
  bool ends_turn = false;

  // The fields of this group, together with the tokens, are enough to rebuild `text` and `thought`.
  //
  // These options have the run's stop conditions. The pointer is null if no stops were watched for.
  std::shared_ptr<const RunOptions> stop_options;
  // This is true if prefix() made this trace from all the tokens of a node that had reached a stop.
  // No later stop may begin in that text.
  bool follows_stop = false;
  // This is set if the trace's markers differ from its parent's, and then says whether the trace
  // starts inside a thought.
  std::optional<bool> switched_to_thinking;
  std::vector<Intervention> interventions;
  // The first `history` tokens are a chat's messages, in which thinking markers are only text.
  int history = 0;

  // This counts the tokens from the root to the end of this trace.
  int path_length = 0;
  // This is a hash of all the path's tokens, which does not depend on where its nodes begin and
  // end. The sampling noise is derived from it.
  std::uint64_t path_hash = 0;

 private:
  TextDecoder::Pushed add(Token token, TextDecoder::Source source, const Vocabulary& vocabulary);
  void count_thinking(const TextDecoder::Pushed& pushed, std::size_t bytes);
};

// Returns whether a path would end inside a thought under these markers. `path` lists the traces
// from the root down.
bool ends_in_thinking(std::span<const Trace* const> path, std::shared_ptr<const Markers> markers,
                      const Vocabulary& vocabulary);

}  // namespace reasoning_core
