#include "decode/supervisor.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

using Action = Verdict::Action;
using Closing = TextDecoder::Closing;

// Returns how many of `tokens` to reserve for the answer when the caller has not set answer_tokens.
std::int64_t usual_reserve(std::int64_t tokens) {
  return std::clamp<std::int64_t>(tokens / 4, 1, 1024);
}

// Returns how many tokens lie between a probe after `probed_at` tokens and the next. Gaps that grow
// keep a long thought's probes cheap, and make its answer hold for longer before it counts.
int gap_after(int probed_at, const AnswerProbe& probe) {
  constexpr int kFirstGap = 64;
  return probe.every.value_or(kFirstGap * std::max(1, probed_at / 8 / kFirstGap));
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
  if (const auto* loop = rules.find<LoopGovernor>()) loop_detector_.emplace(*loop);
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
  if (loop_detector_) loop_detector_->add(trace.tokens.back());
  if (signals_wanted_ > 0) add_signals(trace.entropies.back(), trace.confidences.back());
}

Verdict Supervisor::review(const Trace& trace, Token drawn, const Situation& now) const {
  const Thought& thought = trace.thought;
  if (thought.is_landing()) return {};
  if (!trace.text.thinking()) return ask_governors(trace, now);

  const Vocabulary& vocabulary = rules_->vocabulary();
  const std::string& bytes = vocabulary.pieces[drawn].bytes;
  const Closing closing = trace.text.would_close(bytes);
  const bool too_soon = thought.tokens - thought.marker_tokens < thinking_->minimum;
  const bool ends_turn = vocabulary.is_eos(drawn) && !rules_->options().ignore_eos;
  if (closing != Closing::kNo && !thought.has_tokens_to_feed() && !too_soon &&
      closes_into_constraint(trace, bytes)) {
    return {Action::kClose};
  }
  // If the model closes its thought at this very token, no limit needs to cut the thought short.
  if (closing == Closing::kAtOnce && !thought.has_tokens_to_feed() && !too_soon) return {};
  if (const Verdict verdict = check_limits(trace, now); verdict.action != Action::kGoOn)
    return verdict;
  if (thought.has_tokens_to_feed()) return {};
  if (const Verdict verdict = ask_governors(trace, now); verdict.action != Action::kGoOn)
    return verdict;
  if (too_soon && (closing != Closing::kNo || ends_turn)) return {Action::kWait};
  // A turn that ended within its thought would have no answer, so the thought is landed instead.
  if (ends_turn && !trace.text.markers()->closer.empty())
    return {Action::kLand, {ThinkingEnd::kNatural}};
  return {};
}

// Returns whether the run has a constraint and the token that ends the closing marker also begins
// the answer. The constraint has not checked that part of the token.
bool Supervisor::closes_into_constraint(const Trace& trace, std::string_view bytes) const {
  return rules_->options().constraint && !trace.text.markers()->closer.empty() &&
         bytes.find_first_not_of(kWhiteSpace, trace.text.closing_bytes(bytes)) !=
             std::string_view::npos;
}

Intervention Supervisor::closing(const Trace& trace, Token drawn) const {
  const Vocabulary& vocabulary = rules_->vocabulary();
  const std::string_view bytes = vocabulary.pieces[drawn].bytes;
  std::vector<Token> tokens = vocabulary.spell(bytes.substr(0, trace.text.closing_bytes(bytes)));
  if (tokens.empty()) tokens = trace.text.markers()->closer;
  return {Intervention::Kind::kLanding, {ThinkingEnd::kNatural}, std::move(tokens)};
}

Intervention Supervisor::landing(const Trace& trace, Cause cause, const Situation& now) const {
  const Landing landing(*rules_, trace);
  const auto fits = [&](const std::optional<Room>& room) {
    return !room || landing.fits_in_full(*room);
  };
  return landing.intervention(cause, fits(token_room(trace, now)) && fits(quota_room(now)));
}

Verdict Supervisor::check_limits(const Trace& trace, const Situation& now) const {
  const Thought& thought = trace.thought;
  // If the vocabulary cannot spell the closing marker, no landing is possible.
  if (trace.text.markers()->closer.empty()) return {};
  // A thought that is reopened after a landing is closed again for the same cause. A budget is
  // checked afresh below, because it may have been raised since.
  if (thought.landed && thought.landed->governor != GovernorKind::kBudget)
    return {Action::kLand, *thought.landed};
  if (now.landing_requested) return {Action::kLand, {ThinkingEnd::kRequested}};
  if (thought.tokens >= thinking_->budget.value_or(thought.tokens + 1) ||
      leaves_no_answer(trace, now))
    return {Action::kLand, {ThinkingEnd::kBudget, GovernorKind::kBudget}};
  if (const auto quota = quota_room(now); quota && Landing(*rules_, trace).is_due(*quota))
    return {Action::kLand, {ThinkingEnd::kBudget, GovernorKind::kQuota}};
  if (now.budget_under_load &&
      thought.tokens >= std::max(*now.budget_under_load, thinking_->minimum))
    return {Action::kLand, {ThinkingEnd::kLoad, GovernorKind::kLoad}};
  return {};
}

// Returns the token limit that the thought and its answer must share. There is none for a tree's
// run that has neither a path limit nor answer_tokens, since its children can continue where it
// ends.
std::optional<Room> Supervisor::token_room(const Trace& trace, const Situation& now) const {
  const auto& step = rules_->options().step;
  const int taken = count_of(trace.tokens);
  Room room{now.room, now.room + taken};
  if (step) {
    // The KV cache may hold less than the path's limit.
    room.left = std::min(step->path_limit - step->path_used - taken, now.path_room);
    room.whole = room.left + step->path_used + taken;
  } else if (!now.is_request && thinking_->answer_tokens.value_or(0) == 0) {
    return std::nullopt;
  }
  room.kept = thinking_->answer_tokens.value_or(usual_reserve(room.whole));
  return room;
}

std::optional<Room> Supervisor::quota_room(const Situation& now) const {
  if (!now.quota_room) return std::nullopt;
  const std::int64_t whole = *now.quota_room + now.quota_taken;
  const int asked = thinking_->answer_tokens.value_or(0);
  return Room{*now.quota_room, whole, asked > 0 ? asked : usual_reserve(whole)};
}

bool Supervisor::leaves_no_answer(const Trace& trace, const Situation& now) const {
  const std::optional<Room> room = token_room(trace, now);
  if (!room || room->kept == 0) return false;
  const Landing landing(*rules_, trace);
  if (!landing.is_due(*room)) return false;
  if (thinking_->answer_tokens || rules_->options().step) return true;
  // A plain request lands early only if it has a budget that does not fit.
  return thinking_->budget &&
         *thinking_->budget - trace.thought.tokens >= room->left - landing.length(*room);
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
  if (!loop_detector_ || !loop_detector_->is_looping(loop.threshold)) return {};
  // An answer that keeps to a schema or a grammar is data, whatever it looks like.
  if (trace.thought.constrained && *trace.thought.constrained < kDataWindows * loop.window)
    return {};
  const Action landing = trace.text.thinking() ? Action::kLand : Action::kStop;
  return {loop.action == GovernorAction::kPrune ? Action::kPrune : landing,
          {ThinkingEnd::kLoop, GovernorKind::kLoop}};
}

// Returns whether a confidence, probe or value governor may fire now. Within a thought it may, once
// the minimum is reached. A model that does not think can be pruned at any point, but an answer
// that follows thinking is left alone.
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
  const Markers& markers = *trace.text.markers();
  const int length = count_of(markers.closer) + count_of(markers.answer_opener) +
                     count_of(probe.cue) + probe.max_tokens;
  // A probe's tokens are charged to the quota, so no probe starts if it could use those reserved
  // for the landing and the answer.
  std::optional<Room> quota = quota_room(now);
  if (quota) quota->left -= probe.max_tokens;
  const bool affordable = !quota || !Landing(*rules_, trace).is_due(*quota);
  const bool due = thought.tokens - thought.probed_at >= gap_after(thought.probed_at, probe);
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
