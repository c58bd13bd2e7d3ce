#include "decode/trace.h"

#include "base/hash.h"
#include "base/numeric.h"

namespace reasoning_core {

Trace Trace::fork() const {
  Trace child;
  child.text = text.fork();
  child.usage.prompt_tokens = child.path_length = path_length;
  child.path_hash = path_hash;
  return child;
}

Trace Trace::followed_by(std::span<const Token> given, const Vocabulary& vocabulary) const {
  Trace child = fork();
  for (const Token token : given) {
    if (vocabulary.is_eos(token)) child.text.start_turn();
    child.add(token, vocabulary);
  }
  child.text.forget_for_stops();
  child.text.finish(false, true);
  child.usage.prompt_tokens = child.path_length;
  return child;
}

Trace Trace::prefix(const Trace& parent, int count, const Vocabulary& vocabulary) const {
  if (!seed) return parent.followed_by(std::span(tokens).first(count), vocabulary);
  Trace shorter = parent.fork();
  shorter.seed = seed;
  for (int i = 0; i < count; ++i) shorter.add_sampled(tokens[i], logprobs[i], vocabulary);
  if (!top_logprobs.empty()) {
    shorter.top_logprobs.assign(top_logprobs.begin(), top_logprobs.begin() + count);
  }
  // A stop that has fired cannot lend its end to the next one.
  shorter.follows_stop = count == count_of(tokens) && text.stopped();
  if (shorter.follows_stop) shorter.text.forget_for_stops();
  shorter.text.finish(false, true);
  return shorter;
}

void Trace::add(Token token, const Vocabulary& vocabulary) {
  text.push(vocabulary.bytes(token, path_length == 0),
            vocabulary.pieces[token].kind == TokenKind::kSpecial);
  tokens.push_back(token);
  path_hash = hash_step(path_hash, token);
  ++path_length;
}

void Trace::add_sampled(Token token, float logprob, const Vocabulary& vocabulary) {
  const bool was_thinking = text.thinking();
  add(token, vocabulary);
  logprobs.push_back(logprob);
  ++usage.completion_tokens;
  if (was_thinking || text.thinking()) ++usage.reasoning_tokens;
}

Output Trace::output() const {
  Output output;
  output.tokens = tokens;
  output.logprobs = logprobs;
  output.top_logprobs = top_logprobs;
  text.read(0, output.text, output.reasoning);
  output.raw_text = text.raw_text();
  output.seed = seed;
  output.finish_reason = finish_reason;
  if (text.closed_thinking()) output.thinking_end = ThinkingEnd::kNatural;
  output.usage = usage;
  return output;
}

Delta Trace::read(ReadPosition& position) const {
  Delta delta;
  if (position.tokens < tokens.size()) {
    delta.tokens.assign(tokens.begin() + static_cast<std::ptrdiff_t>(position.tokens),
                        tokens.end());
  }
  position = {tokens.size(), text.read(position.bytes, delta.text, delta.reasoning)};
  return delta;
}

}  // namespace reasoning_core
