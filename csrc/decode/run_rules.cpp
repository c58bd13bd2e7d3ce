#include "decode/run_rules.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>
#include <variant>

#include "base/fail.h"
#include "base/numeric.h"
#include "decode/checks.h"
#include "decode/routed_experts.h"

namespace reasoning_core {
namespace {

void ban(std::vector<std::uint32_t>& mask, Token token) {
  mask[token / 32] &= ~(1U << (token % 32));
}

float confidence_of(std::span<const TokenLogprob> ranked) {
  ranked = ranked.first(std::min(kConfidenceTokens, count_of(ranked)));
  double sum = 0;
  for (const TokenLogprob& entry : ranked) sum -= entry.logprob;
  return static_cast<float>(sum / count_of(ranked));
}

// A token that was fed had all the probability. The model's favourites fill the rest of its ranks.
void make_certain(SampleResult& fed) {
  fed.logprob = 0;
  fed.top_processed = {{fed.token, 0}};
  for (const TokenLogprob& other : fed.top_logprobs) {
    if (other.token != fed.token) fed.top_processed.push_back({other.token, -INFINITY});
  }
}

std::string text_of(std::span<const Token> tokens, const Vocabulary& vocabulary) {
  std::string text;
  for (const Token token : tokens) text += vocabulary.pieces[token].bytes;
  return text;
}

std::shared_ptr<const Markers> markers_of(const Thinking& thinking, const Vocabulary& vocabulary) {
  if (!thinking.open && !thinking.close) return nullptr;
  const Markers& own = *vocabulary.markers;
  Markers markers =
      vocabulary.markers_of(thinking.open ? text_of(*thinking.open, vocabulary) : own.open,
                            thinking.close ? text_of(*thinking.close, vocabulary) : own.close,
                            thinking.close.value_or(own.closer));
  check_markers(markers);
  return std::make_shared<Markers>(std::move(markers));
}

void check_wrap_up(const Thinking& thinking, const Markers& markers, const Vocabulary& vocabulary) {
  if (!thinking.wrap_up) return;
  if (text_of(*thinking.wrap_up, vocabulary).find(markers.close) == std::string::npos) return;
  fail(ErrorCode::kArgument, "wrap_up must not hold the closing marker \"", markers.close,
       "\", which is fed after it");
}

std::shared_ptr<const RunOptions> stop_options_of(const RunOptions& options) {
  auto kept = std::make_shared<RunOptions>();
  kept->stop = options.stop;
  kept->stop_scope = options.stop_scope;
  kept->stop_token_ids = options.stop_token_ids;
  kept->min_tokens = options.min_tokens;
  kept->step = options.step;
  return kept;
}

}  // namespace

RunRules::RunRules(RunOptions options, const Vocabulary& vocabulary, const ModelSpec& spec)
    : options_(std::move(options)), vocabulary_(&vocabulary) {
  check_run_options(options_, vocabulary);
  check_governors(options_.governors, vocabulary, spec);
  if (options_.routed_experts) check_has_experts(spec);
  markers_ = markers_of(options_.thinking, vocabulary);
  check_wrap_up(options_.thinking, markers_ ? *markers_ : *vocabulary.markers, vocabulary);
  stops_ = options_.stop;
  if (options_.step && !options_.step->end.empty()) stops_.push_back(options_.step->end);
  if (options_.thinking.wait.empty()) options_.thinking.wait = vocabulary.wait;
  for (Governor& governor : options_.governors) {
    if (auto* head = std::get_if<ValueHead>(&governor))
      head->layer = checked_layer(head->layer, spec);
  }
  options_.signals = options_.signals || find<ConfidenceGovernor>();
  std::vector<Token>& stop_ids = options_.stop_token_ids;
  std::ranges::sort(stop_ids);
  stop_ids = std::vector(stop_ids.begin(), std::ranges::unique(stop_ids).begin());
  stop_options_ = stop_options_of(options_);
  if (!options_.sampling.logit_bias.empty() && bans_all({}))
    fail(ErrorCode::kArgument, "logit_bias bans every token");
  if (options_.min_tokens == 0) return;
  allowed_early_ = vocabulary.mask;
  const auto ban_early = [&](Token token) { ban(allowed_early_, token); };
  // Ignored end-of-sequence tokens end nothing, so there is no need to avoid them.
  if (!options_.ignore_eos) std::ranges::for_each(vocabulary.eos, ban_early);
  std::ranges::for_each(options_.stop_token_ids, ban_early);
}

bool RunRules::has_penalties() const {
  const SamplingOptions& sampling = options_.sampling;
  return sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 ||
         sampling.frequency_penalty != 0;
}

bool RunRules::bans_all(std::span<const std::uint32_t> allowed) const {
  std::vector<std::uint32_t> left = vocabulary_->mask;
  std::ranges::transform(left, allowed, left.begin(), std::bit_and());
  for (const auto& [token, bias] : options_.sampling.logit_bias) {
    if (std::isinf(bias)) ban(left, token);
  }
  return std::ranges::all_of(left, std::logical_not());
}

bool RunRules::may_stop(const Trace& trace) const {
  return count_of(trace.tokens) >= options_.min_tokens;
}

TextDecoder::Stops RunRules::active_stops(const Trace& trace) const {
  if (!may_stop(trace)) return {};
  const bool step_is_short = options_.step && count_of(trace.tokens) < options_.step->min_tokens;
  return step_is_short ? options_.stop : stops_;
}

std::span<const std::uint32_t> RunRules::allowed(int tokens) const {
  if (tokens < options_.min_tokens) return allowed_early_;
  if (vocabulary_->has_gaps) return vocabulary_->mask;
  return {};
}

std::vector<std::uint32_t> RunRules::allowed_in_answer(const Trace& trace) const {
  std::vector<std::uint32_t> mask = may_stop(trace) ? vocabulary_->mask : allowed_early_;
  if (!options_.ignore_eos) {
    for (const Token token : vocabulary_->eos) ban(mask, token);
    // In a format with headers, the token that begins a turn begins the answer's message too.
    if (trace.thought.turn_opener && !vocabulary_->markers->frame.headers)
      ban(mask, *trace.thought.turn_opener);
  }
  if (trace.thought.landings < 2) return mask;
  const std::string_view open = trace.text.markers()->open;
  const auto trimmed = [](std::string_view text) {
    return text.substr(std::min(text.size(), text.find_first_not_of(kWhiteSpace)));
  };
  const std::string_view marker = trimmed(open);
  for (Token token = 0; token < count_of(vocabulary_->pieces) && !marker.empty(); ++token) {
    const std::string_view piece = trimmed(vocabulary_->pieces[token].bytes);
    if (!piece.empty() && (marker.starts_with(piece) || piece.starts_with(marker)))
      ban(mask, token);
  }
  return mask;
}

void RunRules::record(SampleResult& sampled, Trace& trace) const {
  if (options_.signals) {
    trace.entropies.push_back(sampled.entropy);
    trace.confidences.push_back(confidence_of(sampled.top_logprobs));
  }
  append(trace.routed_experts, sampled.routed_experts);
  const bool is_processed = options_.logprobs_mode == LogprobsMode::kProcessed;
  if (is_processed && trace.thought.has_tokens_to_feed()) make_certain(sampled);
  if (options_.top_logprobs == 0) return;
  std::vector<TokenLogprob>& ranked = is_processed ? sampled.top_processed : sampled.top_logprobs;
  ranked.resize(std::min(options_.top_logprobs, count_of(ranked)));
  trace.top_logprobs.push_back(std::move(ranked));
}

std::optional<FinishReason> RunRules::accept(Token token, float logprob, Trace& trace) const {
  const bool is_end = !options_.ignore_eos && vocabulary_->is_eos(token);
  const bool is_stop =
      trace.next_may_stop() && std::ranges::binary_search(options_.stop_token_ids, token);
  const bool hides_end = is_end && options_.keep_special_tokens;
  if ((is_stop || hides_end) && !options_.keep_stop) trace.text.cut();
  trace.add_sampled(token, logprob, *vocabulary_);
  trace.text.match_stops(active_stops(trace));
  if (is_stop) trace.text.cut();
  if (is_end) return FinishReason::kEos;
  if (trace.text.stopped()) return FinishReason::kStop;
  return std::nullopt;
}

}  // namespace reasoning_core
