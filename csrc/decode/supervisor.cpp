#include "decode/supervisor.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

using Action = Verdict::Action;
using Closing = TextDecoder::Closing;

// What is kept for the answer out of `tokens`, where the caller has not said.
std::int64_t usual_reserve(std::int64_t tokens) {
  return std::clamp<std::int64_t>(tokens / 4, 1, 1024);
}

Verdict converged(GovernorKind kind, GovernorAction action) {
  return {action == GovernorAction::kLand ? Action::kLand : Action::kPrune,
          {ThinkingEnd::kConverged, kind}};
}

double value_of(const ValueHead& head, std::span<const float> hidden) {
  const double logit =
      std::inner_product(hidden.begin(), hidden.end(), head.weights.begin(), head.bias);
  return 1 / (1 + std::exp(-logit));
}

}  // namespace

Supervisor::Supervisor(const RunRules& rules)
    : rules_(&rules), thinking_(&rules.options().thinking) {
  if (const auto* loop = rules.find<LoopGovernor>()) novelty_.emplace(*loop);
  for (const Governor& governor : rules.options().governors) {
    if (const auto* confidence = std::get_if<ConfidenceGovernor>(&governor))
      signals_wanted_ = std::max(signals_wanted_, 2 * confidence->window);
  }
}

void Supervisor::add_signals(float entropy, float confidence) {
  entropies_.add(entropy);
  confidences_.add(confidence);
}

void Supervisor::observe(const Trace& trace) {
  if (trace.thought.stretch == 0) {
    *this = Supervisor(*rules_);
    return;
  }
  if (novelty_) novelty_->add(trace.tokens.back());
  if (signals_wanted_ > 0) add_signals(trace.entropies.back(), trace.confidences.back());
}

Verdict Supervisor::review(const Trace& trace, Token drawn, const Situation& now) const {
  const Thought& thought = trace.thought;
  if (thought.is_landing()) return {};
  if (!trace.text.thinking()) return ask_governors(trace, now);

  const Vocabulary& vocabulary = rules_->vocabulary();
  const Closing closing = trace.text.would_close(vocabulary.pieces[drawn].bytes);
  const bool too_soon = thought.tokens - thought.marker_tokens < thinking_->minimum;
  const bool ends_turn = vocabulary.is_eos(drawn) && !rules_->options().ignore_eos;
  // Such a token would get past the constraint, so the marker is fed in its place.
  if (rules_->options().constraint && !thought.owes_tokens() && !too_soon &&
      !trace.text.markers()->closer.empty() &&
      (ends_turn ||
       (closing != Closing::kNo && trace.text.would_answer(vocabulary.pieces[drawn].bytes)))) {
    return {Action::kLand, {ThinkingEnd::kNatural}};
  }
  // A thought that ends by itself at this very token was not cut short.
  if (closing == Closing::kAtOnce && !thought.owes_tokens() && !too_soon) return {};
  if (const Verdict verdict = check_limits(trace, now); verdict.action != Action::kGoOn)
    return verdict;
  if (thought.owes_tokens()) return {};
  if (const Verdict verdict = ask_governors(trace, now); verdict.action != Action::kGoOn)
    return verdict;
  const bool ends = closing != Closing::kNo || ends_turn;
  return {ends && too_soon ? Action::kWait : Action::kGoOn};
}

Verdict Supervisor::check_limits(const Trace& trace, const Situation& now) const {
  const Thought& thought = trace.thought;
  // Without a way to spell the marker, nothing can land.
  if (trace.text.markers()->closer.empty()) return {};
  // A budget may have been raised since it landed.
  if (thought.landed && thought.landed->governor != GovernorKind::kBudget)
    return {Action::kLand, *thought.landed};
  if (now.landing_requested) return {Action::kLand, {ThinkingEnd::kRequested}};
  if (thought.tokens >= thinking_->budget.value_or(thought.tokens + 1) ||
      leaves_no_answer(trace, now))
    return {Action::kLand, {ThinkingEnd::kBudget, GovernorKind::kBudget}};
  if (now.quota_room && *now.quota_room <= landing_length(trace) + quota_reserve(now))
    return {Action::kLand, {ThinkingEnd::kBudget, GovernorKind::kQuota}};
  if (now.budget_under_load &&
      thought.tokens >= std::max(*now.budget_under_load, thinking_->minimum))
    return {Action::kLand, {ThinkingEnd::kLoad, GovernorKind::kLoad}};
  return {};
}

std::int64_t Supervisor::quota_reserve(const Situation& now) const {
  if (thinking_->answer_tokens > 0) return thinking_->answer_tokens.value_or(0);
  return usual_reserve(now.quota_room.value_or(0) + now.quota_taken);
}

bool Supervisor::leaves_no_answer(const Trace& trace, const Situation& now) const {
  const int after_landing = now.room - landing_length(trace);
  if (thinking_->answer_tokens)
    return *thinking_->answer_tokens > 0 && after_landing <= *thinking_->answer_tokens;
  if (!thinking_->budget || !now.is_request) return false;
  const bool budget_fits = *thinking_->budget - trace.thought.tokens < after_landing;
  return !budget_fits && after_landing <= usual_reserve(now.room + count_of(trace.tokens));
}

int Supervisor::landing_length(const Trace& trace) const {
  return count_of(trace.text.markers()->closer) +
         (trace.thought.landed ? 0 : count_of(thinking_->lead_in));
}

std::vector<Token> Supervisor::landing_tokens(const Trace& trace) const {
  std::vector<Token> tokens = trace.text.markers()->closer;
  tokens.insert(tokens.end(), thinking_->lead_in.begin(), thinking_->lead_in.end());
  tokens.resize(landing_length(trace));
  return tokens;
}

Verdict Supervisor::ask_governors(const Trace& trace, const Situation& now) const {
  std::size_t heads = 0;
  for (const Governor& governor : rules_->options().governors) {
    Verdict verdict;
    if (const auto* loop = std::get_if<LoopGovernor>(&governor)) {
      verdict = ask(*loop, trace);
    } else if (const auto* confidence = std::get_if<ConfidenceGovernor>(&governor)) {
      verdict = ask(*confidence, trace);
    } else if (const auto* probe = std::get_if<AnswerProbe>(&governor)) {
      verdict = ask(*probe, trace, now);
    } else if (heads < now.hidden.size()) {
      verdict = ask(*std::get_if<ValueHead>(&governor), trace, now.hidden[heads++]);
    }
    const bool ends_run = verdict.action == Action::kStop || verdict.action == Action::kPrune;
    const bool possible =
        ends_run ? rules_->may_stop(trace) : !trace.text.markers()->closer.empty();
    if (verdict.action != Action::kGoOn && possible) return verdict;
  }
  return {};
}

Verdict Supervisor::ask(const LoopGovernor& loop, const Trace& trace) const {
  if (!novelty_ || !novelty_->is_looping(loop.threshold)) return {};
  const Action landing = trace.text.thinking() ? Action::kLand : Action::kStop;
  return {loop.action == GovernorAction::kPrune ? Action::kPrune : landing,
          {ThinkingEnd::kLoop, GovernorKind::kLoop}};
}

// A model that does not think can be pruned all along, but an answer after thinking is left alone.
bool Supervisor::may_converge(const Trace& trace, GovernorAction action) const {
  const Thought& thought = trace.thought;
  if (thought.stretch == 0) return false;
  if (trace.text.thinking()) return thought.tokens >= thinking_->minimum;
  return action == GovernorAction::kPrune && thought.tokens == 0 && !thought.landed;
}

Verdict Supervisor::ask(const ConfidenceGovernor& governor, const Trace& trace) const {
  const int window = governor.window;
  const bool has_trend = governor.entropy_trend_below || governor.confidence_trend_below;
  if (entropies_.size() < (has_trend ? 2 : 1) * window || !may_converge(trace, governor.action) ||
      !trace.text.just_had(governor.step)) {
    return {};
  }
  const auto below = [](double value, std::optional<double> bound) {
    return !bound || value < *bound;
  };
  const double confidence = confidences_.mean(window);
  const bool fires =
      below(entropies_.mean(window), governor.entropy_below) &&
      below(confidence, governor.confidence_below) &&
      (!governor.confidence_above || confidence > *governor.confidence_above) &&
      (!has_trend || (below(entropies_.trend(window), governor.entropy_trend_below) &&
                      below(confidences_.trend(window), governor.confidence_trend_below)));
  return fires ? converged(GovernorKind::kConfidence, governor.action) : Verdict{};
}

Verdict Supervisor::ask(const AnswerProbe& probe, const Trace& trace, const Situation& now) const {
  const Thought& thought = trace.thought;
  if (!trace.text.thinking() || !may_converge(trace, probe.action)) return {};
  if (thought.agreeing >= probe.agree) return converged(GovernorKind::kAnswerProbe, probe.action);
  const int length =
      count_of(trace.text.markers()->closer) + count_of(probe.cue) + probe.max_tokens;
  // Near the end of a quota, what is left is for the answer.
  const bool affordable =
      !now.quota_room ||
      *now.quota_room > probe.max_tokens + landing_length(trace) + quota_reserve(now);
  const bool due = thought.tokens - thought.probed_at >= probe.every;
  return {due && length <= now.path_room && affordable ? Action::kProbe : Action::kGoOn};
}

Verdict Supervisor::ask(const ValueHead& head, const Trace& trace,
                        std::span<const float> hidden) const {
  if (!may_converge(trace, head.action) || !trace.text.just_had(head.step)) return {};
  const bool high = value_of(head, hidden) >= head.threshold;
  return high == (head.action == GovernorAction::kLand)
             ? converged(GovernorKind::kValueHead, head.action)
             : Verdict{};
}

}  // namespace reasoning_core
