// This header has a fake model that writes given pieces of text, one piece for each token. Tests
// use it to check how the engine decodes text, finds stops and streams output.
#pragma once

#include "fake_backend.h"

namespace reasoning_core::test {

using Pieces = std::vector<std::string>;

constexpr Token kEos = 256;
constexpr Token kSpecial = 257;

inline Pieces bytes_of(const std::string& text) {
  Pieces pieces;
  for (const char byte : text) pieces.emplace_back(1, byte);
  return pieces;
}

inline Vocabulary with_pieces(const Pieces& pieces) {
  Vocabulary vocabulary = byte_vocabulary();
  vocabulary.pieces.push_back({"<eos>", TokenKind::kSpecial});
  vocabulary.pieces.push_back({"<special>", TokenKind::kSpecial});
  for (const std::string& piece : pieces) vocabulary.pieces.push_back({piece, TokenKind::kText});
  vocabulary.eos = {kEos};
  vocabulary.finish();
  vocabulary.wrap_up = {};
  return vocabulary;
}

inline RunOptions stopping(const Pieces& stops, StopScope scope = StopScope::kAnswer) {
  RunOptions options;
  options.stop = stops;
  options.stop_scope = scope;
  return options;
}

inline bool is_valid_utf8(const std::string& text) {
  std::string copy;
  Utf8Stream().push(text, copy);
  return copy == text;
}

// After `prompt`, this engine's model writes each of `pieces` as one token, and then writes the
// end-of-sequence token.
struct Scripted : FakeEngine {
  explicit Scripted(const Pieces& pieces, Tokens given = ids_of("?"))
      : FakeEngine(64, {}, with_pieces(pieces)), prompt(std::move(given)) {
    backend->script = [this, count = count_of(pieces)](int position) {
      const int own = position - count_of(prompt);
      return own < count ? kSpecial + 1 + own : kEos;
    };
  }

  // Starts a run with `begin`, reads it after every step, and returns its output. It checks that
  // each delta is valid UTF-8, and that the deltas concatenate to the output.
  Output stream(const std::function<Run()>& begin) {
    backend->pause();
    const Run run = begin();
    ReadPosition position;
    Delta whole;
    while (!whole.last) {
      step();
      const Delta delta = run.read(position);
      CHECK(is_valid_utf8(delta.text));
      CHECK(is_valid_utf8(delta.reasoning));
      whole.text += delta.text;
      whole.reasoning += delta.reasoning;
      whole.text_with_reasoning += delta.text_with_reasoning;
      whole.tokens = joined(whole.tokens, delta.tokens);
      whole.logprobs.insert(whole.logprobs.end(), delta.logprobs.begin(), delta.logprobs.end());
      whole.last = delta.last;
    }
    backend->resume();
    Output output = run.output();
    CHECK(whole.text == output.text);
    CHECK(whole.text_with_reasoning == output.text_with_reasoning);
    CHECK(whole.logprobs == output.logprobs);
    CHECK(whole.reasoning == output.reasoning);
    CHECK(whole.tokens == output.tokens);
    return output;
  }

  Output stream(const RunOptions& options = {}) {
    return stream([&] { return submit(engine, prompt, options); });
  }

  Tokens prompt;
};

}  // namespace reasoning_core::test
