#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "decode/text_decoder.h"
#include "model/vocabulary.h"
#include "reasoning_core/results.h"

namespace reasoning_core {

// One node's own tokens, and the decoding state at their end, which its children start from.
struct Trace {
  // No tokens of its own, at this one's end. It takes O(1).
  Trace fork() const;
  // A finished fork, with tokens that are given and not sampled.
  Trace followed_by(std::span<const Token> given, const Vocabulary& vocabulary) const;
  // A finished fork of `parent` with the first `count` of these tokens.
  Trace prefix(const Trace& parent, int count, const Vocabulary& vocabulary) const;

  void add_sampled(Token token, float logprob, const Vocabulary& vocabulary);

  Output output() const;
  Delta read(ReadPosition& position) const;

  std::vector<Token> tokens;
  std::vector<float> logprobs;
  std::vector<std::vector<TokenLogprob>> top_logprobs;
  TextDecoder text;
  std::optional<std::uint64_t> seed;  // Set if the tokens are sampled.
  std::optional<FinishReason> finish_reason;
  Usage usage;
  // With the tokens, these two are enough to make `text` again.
  std::shared_ptr<const RunOptions> stopped_by;  // Null unless stops were watched for.
  bool follows_stop = false;                     // It is the whole of a node whose stop had fired.

  int path_length = 0;
  std::uint64_t path_hash = 0;  // Of the path's tokens alone, wherever its nodes begin and end.

 private:
  void add(Token token, const Vocabulary& vocabulary);
};

}  // namespace reasoning_core
