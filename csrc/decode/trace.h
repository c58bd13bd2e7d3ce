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

// One node's own tokens, and the decoding state at their end, which its children start from.
struct Trace {
  // No tokens of its own, at this one's end. It takes O(1).
  Trace fork() const;
  // A finished fork, with tokens that are given and not sampled. The first `messages` of them
  // become its `history`.
  Trace followed_by(std::span<const Token> given, const Vocabulary& vocabulary,
                    int messages = 0) const;
  // A finished fork of `parent` with the first `count` of these tokens.
  Trace prefix(const Trace& parent, int count, const Vocabulary& vocabulary) const;

  // For a fork with no tokens yet. `thinking` is the path's phase under these markers.
  void switch_markers(std::shared_ptr<const Markers> markers, bool thinking);
  // It takes effect before the next token.
  void intervene(Intervention intervention);
  // Repeats those of another trace's interventions that came before the next token.
  void replay(std::span<const Intervention> recorded);
  void add_sampled(Token token, float logprob, const Vocabulary& vocabulary);
  // A fed token that is not part of the closing marker is no reason to stop.
  bool next_may_stop() const;
  // Its thought has closed and it has said nothing since, so the model may not end its turn yet.
  bool must_answer() const { return thought.owes_answer && !text.thinking(); }

  Output output() const;
  Delta read(ReadPosition& position) const;

  std::vector<Token> tokens;
  std::vector<float> logprobs;
  std::vector<std::vector<TokenLogprob>> top_logprobs, prompt_logprobs;
  std::vector<float> entropies, confidences;  // [tokens], or empty.
  std::vector<int> forced_indices;
  TextDecoder text;
  Thought thought;
  std::optional<std::uint64_t> seed;  // Set if the tokens are sampled.
  std::optional<FinishReason> finish_reason;
  std::optional<ThinkingEnd> thinking_end;
  std::optional<GovernorKind> governor;
  Usage usage;
  bool starts_turn = false;  // It is a prompt, or given text that has or follows a turn's end.
  bool ends_turn = false;    // The path's last token is an end-of-sequence.

  // With the tokens, these are enough to make `text` and `thought` again.
  std::shared_ptr<const RunOptions> stopped_by;  // Null unless stops were watched for.
  bool follows_stop = false;                     // It is the whole of a node whose stop had fired.
  std::optional<bool> switched_to_thinking;      // Set if its markers are not its parent's.
  std::vector<Intervention> interventions;
  int history = 0;  // Its first so many tokens are a chat's messages, where markers are only text.

  int path_length = 0;
  std::uint64_t path_hash = 0;  // Of the path's tokens alone, wherever its nodes begin and end.

 private:
  TextDecoder::Pushed add(Token token, TextDecoder::Source source, const Vocabulary& vocabulary);
  void count_thinking(const TextDecoder::Pushed& pushed, std::size_t bytes);
};

// Whether a path, from its root down, would end in thinking under these markers.
bool ends_in_thinking(std::span<const Trace* const> path, std::shared_ptr<const Markers> markers,
                      const Vocabulary& vocabulary);

}  // namespace reasoning_core
