#include "decode/constrained_answer.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

#include "base/fail.h"
#include "base/numeric.h"

namespace reasoning_core {
namespace {

std::vector<Token> last_tokens(std::span<const Trace* const> path, int count) {
  std::vector<Token> tokens;
  for (const Trace* trace : std::views::reverse(path)) {
    const int taken = std::min(count - count_of(tokens), count_of(trace->tokens));
    tokens.insert(tokens.end(), trace->tokens.rbegin(), trace->tokens.rbegin() + taken);
  }
  std::ranges::reverse(tokens);
  return tokens;
}

bool starts_with_space(std::string_view bytes) { return bytes.find_first_of(kWhiteSpace) == 0; }

}  // namespace

ConstrainedAnswer::ConstrainedAnswer(const RunRules& rules, const Trace& first,
                                     std::span<const Trace* const> path)
    : vocabulary_(&rules.vocabulary()),
      feeds_header_(vocabulary_->markers->frame.headers &&
                    !vocabulary_->markers->answer_opener.empty() &&
                    !rules.options().constrains_headers),
      initial_(rules.options().constraint),
      shared_(initial_) {
  queue_tokens(last_tokens(path, first.thought.constrained.value_or(0)));
  make_mask();
  if (is_undecided(first)) {
    for (const Token token : last_tokens(path, first.thought.undecided)) {
      follow_undecided(token);
      if (needs_mask()) make_mask();
    }
  }
  shared_ = std::exchange(own_, nullptr);
}

bool ConstrainedAnswer::is_due(const Trace& trace) {
  return !trace.text.thinking() && !trace.thought.has_tokens_to_feed();
}

bool ConstrainedAnswer::is_undecided(const Trace& trace) {
  const Thought& thought = trace.thought;
  return !thought.constrained && !thought.landed && thought.tokens == 0 && trace.text.may_open();
}

const std::vector<std::uint32_t>& ConstrainedAnswer::allowed(const Trace& trace) const {
  return is_undecided(trace) ? vocabulary_->mask : *mask_;
}

bool ConstrainedAnswer::covers(const Trace& trace, Token token) const {
  if (!is_due(trace)) return false;
  if (!is_undecided(trace)) return true;
  const std::string& bytes = vocabulary_->pieces[token].bytes;
  // White space is streamed at once and cannot be hidden later, so the constraint must allow it in
  // case an answer follows.
  if (starts_with_space(bytes) && !allows(token) && !began_disallowed_opener_) return true;
  return !trace.text.would_lead_to_thinking(bytes);
}

bool ConstrainedAnswer::allows(Token token) const {
  return ((*mask_)[token / 32] >> (token % 32) & 1U) != 0;
}

bool ConstrainedAnswer::needs_header(const Trace& trace) const {
  return feeds_header_ && !trace.thought.constrained && !trace.text.missing_header().empty();
}

bool ConstrainedAnswer::rules_out(const Trace& trace, Token token) const {
  return covers(trace, token) && (needs_header(trace) || !allows(token));
}

Intervention ConstrainedAnswer::takeover(const Trace& trace) const {
  if (needs_header(trace)) {
    std::vector<Token> rest = vocabulary_->spell(trace.text.missing_header());
    if (rest.empty()) rest = vocabulary_->markers->answer_opener;
    return {.kind = Intervention::Kind::kFeed, .tokens = std::move(rest)};
  }
  return {.kind = Intervention::Kind::kConstraint, .earlier_tokens = followed_};
}

void ConstrainedAnswer::follow(const Trace& trace) {
  if (trace.thought.constrained) {
    queue_tokens(std::span(trace.tokens).last(1));
  } else if (is_undecided(trace)) {
    follow_undecided(trace.tokens.back());
  } else {
    restart();
  }
}

void ConstrainedAnswer::follow_undecided(Token token) {
  // Before a header has ended, no token can be part of the answer.
  if (began_disallowed_opener_ || feeds_header_) return;
  if (allows(token)) {
    queue_tokens({&token, 1});
    ++followed_;
    return;
  }
  restart();
  // Only an ancestor that had no constraint can have written white space that is not allowed.
  began_disallowed_opener_ = !starts_with_space(vocabulary_->pieces[token].bytes);
}

void ConstrainedAnswer::restart() {
  began_disallowed_opener_ = false;
  if (std::exchange(followed_, 0) == 0) return;
  shared_ = initial_;
  own_ = nullptr;
  queue_tokens({});
}

void ConstrainedAnswer::queue_tokens(std::span<const Token> tokens) {
  queued_tokens_.assign(tokens.begin(), tokens.end());
  mask_ = nullptr;
}

void ConstrainedAnswer::make_mask() {
  std::vector<std::uint32_t> mask(vocabulary_->mask.size());
  try {
    if (!own_) own_ = shared_->clone();
    if (!own_) fail(ErrorCode::kArgument, "clone() gave null");
    for (const Token token : std::exchange(queued_tokens_, {})) own_->accept(token);
    own_->allowed(mask);
  } catch (const std::exception& error) {
    fail(ErrorCode::kArgument,
         "the answer cannot be held to its schema or grammar: ", error.what());
  }
  std::ranges::transform(mask, vocabulary_->mask, mask.begin(), std::bit_and());
  if (std::ranges::all_of(mask, std::logical_not()))
    fail(ErrorCode::kArgument, "the schema or grammar allows no token of this vocabulary next");
  mask_ = std::make_shared<const std::vector<std::uint32_t>>(std::move(mask));
}

}  // namespace reasoning_core
