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

}  // namespace

ConstrainedAnswer::ConstrainedAnswer(const RunRules& rules, const Trace& first,
                                     std::span<const Trace* const> path)
    : vocabulary_(&rules.vocabulary()), shared_(rules.options().constraint) {
  const std::string& open = first.text.markers()->open;
  if (!open.empty()) opener_ = vocabulary_->find(open);
  move_on(last_tokens(path, first.thought.constrained.value_or(0)));
  shared_ = std::exchange(own_, nullptr);
}

bool ConstrainedAnswer::is_due(const Trace& trace) {
  return !trace.text.thinking() && !trace.thought.owes_tokens();
}

bool ConstrainedAnswer::may_open_thinking(const Trace& trace) {
  const Thought& thought = trace.thought;
  return !thought.constrained && !thought.landed && thought.tokens == 0;
}

std::vector<std::uint32_t> ConstrainedAnswer::allowed(const Trace& trace) const {
  std::vector<std::uint32_t> mask = *mask_;
  if (opener_ && may_open_thinking(trace)) mask[*opener_ / 32] |= 1U << (*opener_ % 32);
  return mask;
}

bool ConstrainedAnswer::covers(const Trace& trace, Token token) const {
  return is_due(trace) && !(token == opener_ && may_open_thinking(trace));
}

void ConstrainedAnswer::accept(Token token) { move_on({&token, 1}); }

void ConstrainedAnswer::move_on(std::span<const Token> tokens) {
  std::vector<std::uint32_t> mask(vocabulary_->mask.size());
  try {
    if (!own_) own_ = shared_->clone();
    if (!own_) fail(ErrorCode::kArgument, "clone() gave null");
    for (const Token token : tokens) own_->accept(token);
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
