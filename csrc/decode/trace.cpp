#include "decode/trace.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/numeric.h"
#include "decode/routed_experts.h"

namespace reasoning_core {
namespace {

using Source = TextDecoder::Source;

template <class Item>
std::vector<Item> first_of(const std::vector<Item>& items, int count) {
  return {items.begin(), items.begin() + std::min(count, count_of(items))};
}

template <class Item>
std::vector<Item> rest_of(const std::vector<Item>& items, std::size_t first) {
  return {items.begin() + static_cast<std::ptrdiff_t>(std::min(first, items.size())), items.end()};
}

}  // namespace

Trace Trace::fork() const {
  Trace child;
  child.text = text.fork();
  child.thought = thought;
  child.usage.prompt_tokens = child.path_length = path_length;
  child.path_hash = path_hash;
  child.ends_turn = ends_turn;
  return child;
}

Trace Trace::followed_by(std::span<const Token> given, const Vocabulary& vocabulary,
                         int messages) const {
  Trace child = fork();
  if (!text.markers()) child.text.use_markers(vocabulary.markers, false);
  child.starts_turn = path_length == 0;
  child.history = messages;
  for (const Token token : given) {
    const bool is_history = count_of(child.tokens) < messages;
    if (is_history || child.ends_turn || vocabulary.is_eos(token)) {
      child.text.end_turn();
      child.thought = {};
      child.starts_turn = true;
    }
    child.thought.feed = nullptr;
    child.thought.constrained.reset();
    child.thought.marker_bytes = child.thought.marker_tokens = child.thought.undecided = 0;
    const auto pushed =
        child.add(token, is_history ? Source::kLiteral : Source::kGiven, vocabulary);
    if (!is_history && !child.thought.turn_opener && !vocabulary.is_eos(token) &&
        vocabulary.pieces[token].kind == TokenKind::kSpecial) {
      child.thought.turn_opener = token;
    }
    if (pushed.changed_phase) child.thought.stretch = 0;
    // A caller who opens a thought in given text wants more thinking, so earlier landings are
    // forgotten.
    if (pushed.changed_phase && child.text.thinking()) {
      child.thought.landed.reset();
      child.thought.agreeing = child.thought.landings = 0;
    }
    if (pushed.closed) child.thinking_end = ThinkingEnd::kNatural;
  }
  if (child.starts_turn) {
    child.text.start_turn();
  } else if (!given.empty()) {
    child.text.resume_turn();
  }
  child.text.forget_for_stops();
  child.text.finish({}, true);
  child.usage.prompt_tokens = child.path_length;
  return child;
}

Trace Trace::prefix(const Trace& parent, int count, const Vocabulary& vocabulary) const {
  if (!seed)
    return parent.followed_by(std::span(tokens).first(count), vocabulary, std::min(history, count));
  Trace shorter = parent.fork();
  shorter.seed = seed;
  if (switched_to_thinking) shorter.switch_markers(text.markers(), *switched_to_thinking);
  for (int i = 0; i < count; ++i) {
    shorter.replay(interventions);
    shorter.add_sampled(tokens[i], logprobs[i], vocabulary);
  }
  shorter.weight_versions = first_of(weight_versions, count);
  shorter.routed_experts = first_positions(routed_experts, count);
  shorter.top_logprobs = first_of(top_logprobs, count);
  shorter.entropies = first_of(entropies, count);
  shorter.confidences = first_of(confidences, count);
  if (count == count_of(tokens)) shorter.replay(interventions);
  // The end of a stop that has already matched must not become the beginning of the next match.
  shorter.follows_stop = count == count_of(tokens) && text.stopped();
  if (shorter.follows_stop) shorter.text.forget_for_stops();
  shorter.text.finish({}, true);
  return shorter;
}

void Trace::switch_markers(std::shared_ptr<const Markers> markers, bool thinking) {
  if (thinking != text.thinking()) thought.stretch = 0;
  if (thinking) thought.constrained.reset();
  thought.feed = nullptr;
  thought.marker_bytes = thought.marker_tokens = thought.undecided = 0;
  text.use_markers(std::move(markers), thinking);
  switched_to_thinking = thinking;
}

void Trace::intervene(Intervention intervention) {
  intervention.at = count_of(tokens);
  usage.probe_tokens += intervention.probe_tokens;
  if (intervention.kind == Intervention::Kind::kProbe) {
    const bool agrees = std::exchange(thought.answer, intervention.answer) == intervention.answer;
    thought.agreeing = intervention.answer == 0 ? 0 : 1 + (agrees ? thought.agreeing : 0);
    thought.probed_at = thought.tokens;
  }
  if (!intervention.tokens.empty()) {
    thought.feed = std::make_shared<Intervention>(intervention);
    thought.fed = 0;
  }
  if (intervention.kind == Intervention::Kind::kConstraint) {
    thought.constrained = intervention.earlier_tokens;
    if (intervention.earlier_tokens == 0) text.hide_partial_marker();
  }
  if (intervention.kind == Intervention::Kind::kFeed) text.hide_partial_marker();
  if (intervention.kind == Intervention::Kind::kLanding) {
    thought.landed = intervention.cause;
    ++thought.landings;
    governor = intervention.cause.governor;
  }
  interventions.push_back(std::move(intervention));
}

void Trace::replay(std::span<const Intervention> recorded) {
  while (interventions.size() < recorded.size() &&
         recorded[interventions.size()].at == count_of(tokens)) {
    intervene(recorded[interventions.size()]);
  }
}

TextDecoder::Pushed Trace::add(Token token, Source source, const Vocabulary& vocabulary) {
  const auto pushed = text.push(vocabulary.bytes(token, path_length == 0),
                                vocabulary.pieces[token].kind == TokenKind::kSpecial,
                                thought.constrained ? Source::kLiteral : source);
  if (pushed.closed && source != Source::kGiven) thought.owes_answer = true;
  if (pushed.is_answer) thought.owes_answer = false;
  if (thought.constrained) ++*thought.constrained;
  tokens.push_back(token);
  path_hash = hash_step(path_hash, token);
  ++path_length;
  ends_turn = vocabulary.is_eos(token);
  if (ends_turn) text.end_sequence();
  return pushed;
}

bool Trace::next_may_stop() const {
  if (!thought.has_tokens_to_feed()) return true;
  return thought.is_landing() && text.thinking() && thought.fed >= thought.feed->wrap_up_tokens;
}

void Trace::add_sampled(Token token, float logprob, const Vocabulary& vocabulary) {
  const bool may_stop = next_may_stop();
  const auto pushed =
      add(token, thought.has_tokens_to_feed() ? Source::kFed : Source::kSampled, vocabulary);
  thought.undecided = text.may_open() && !thought.has_tokens_to_feed() ? thought.undecided + 1 : 0;
  if (!may_stop) text.forget_for_stops();
  logprobs.push_back(logprob);
  ++usage.completion_tokens;
  thought.stretch = pushed.changed_phase ? 0 : thought.stretch + 1;
  count_thinking(pushed, vocabulary.pieces[token].bytes.size());
  if (pushed.closed && thought.is_landing()) {
    thinking_end = thought.feed->cause.end;
    governor = thought.feed->cause.governor;
  } else if (pushed.closed && !thinking_end) {
    thinking_end = ThinkingEnd::kNatural;
  }
  if (!thought.has_tokens_to_feed()) return;
  forced_indices.push_back(count_of(tokens) - 1);
  if (++thought.fed == count_of(thought.feed->tokens)) thought.feed = nullptr;
}

// When the model writes the closing marker in several tokens, they count as thinking until the
// marker is complete, and are then subtracted.
void Trace::count_thinking(const TextDecoder::Pushed& pushed, std::size_t bytes) {
  int change = pushed.is_thinking && !thought.is_landing() ? 1 : 0;
  const std::size_t partial = change == 1 && !pushed.closed ? text.partial_marker_bytes() : 0;
  if (pushed.closed && pushed.marker_bytes >= thought.marker_bytes) change -= thought.marker_tokens;
  thought.tokens += change;
  usage.reasoning_tokens = std::max(0, usage.reasoning_tokens + change);
  if (partial < thought.marker_bytes + bytes) thought.marker_bytes = thought.marker_tokens = 0;
  if (partial < bytes) return;
  ++thought.marker_tokens;
  thought.marker_bytes += bytes;
}

Output Trace::output() const {
  Output output;
  output.tokens = tokens;
  output.logprobs = logprobs;
  output.weight_versions = weight_versions;
  output.routed_experts = routed_experts;
  output.prompt_routed_experts = prompt_routed_experts;
  output.top_logprobs = top_logprobs;
  output.prompt_logprobs = prompt_logprobs;
  output.entropies = entropies;
  output.confidences = confidences;
  output.forced_indices = forced_indices;
  Delta shown;
  text.read(0, shown);
  output.text = std::move(shown.text);
  output.reasoning = std::move(shown.reasoning);
  output.text_with_reasoning = std::move(shown.text_with_reasoning);
  output.markup = std::move(shown.markup);
  output.raw_text = text.raw_text();
  output.seed = seed;
  output.finish_reason = finish_reason;
  output.thinking_end = thinking_end;
  output.governor = governor;
  output.usage = usage;
  return output;
}

Delta Trace::read(ReadPosition& position) const {
  Delta delta;
  delta.tokens = rest_of(tokens, position.tokens);
  delta.logprobs = rest_of(logprobs, position.tokens);
  delta.top_logprobs = rest_of(top_logprobs, position.tokens);
  position = {tokens.size(), text.read(position.bytes, delta)};
  return delta;
}

bool ends_in_thinking(std::span<const Trace* const> path, std::shared_ptr<const Markers> markers,
                      const Vocabulary& vocabulary) {
  Trace again;
  again.text.use_markers(std::move(markers), false);
  for (const Trace* trace : path) {
    if (!trace->seed) {
      again = again.followed_by(trace->tokens, vocabulary, trace->history);
      continue;
    }
    again = again.fork();
    for (const Token token : trace->tokens) again.add_sampled(token, 0, vocabulary);
  }
  return again.text.thinking();
}

}  // namespace reasoning_core
