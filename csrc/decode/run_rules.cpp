#include "decode/run_rules.h"

#include <algorithm>
#include <limits>
#include <unordered_set>
#include <utility>

#include "base/fail.h"
#include "base/numeric.h"

namespace reasoning_core {
namespace {

constexpr int kMaxStops = 64;
constexpr int kMaxTopLogprobs = 1024;
constexpr float kLargest = 1e6;  // Keeps every adjusted logit finite.
constexpr int kAnyCount = std::numeric_limits<int>::max();

// Written so that NaN fails.
template <class T>
void check_range(const char* name, T value, T low, T high) {
  if (value >= low && value <= high) return;
  const bool unbounded = high == static_cast<T>(kAnyCount);
  fail(ErrorCode::kArgument, name, " must be ",
       unbounded ? concat("at least ", low) : concat("from ", low, " to ", high), ", got ", value);
}

void check_sampling(const SamplingOptions& sampling, const Vocabulary& vocabulary) {
  check_range("temperature", sampling.temperature, 0.0F, kLargest);
  check_range("top_k", sampling.top_k, 0, kAnyCount);
  check_range("top_p", sampling.top_p, 0.0F, 1.0F);
  check_range("min_p", sampling.min_p, 0.0F, 1.0F);
  check_range("repetition_penalty", sampling.repetition_penalty, 1 / kLargest, kLargest);
  check_range("presence_penalty", sampling.presence_penalty, -kLargest, kLargest);
  check_range("frequency_penalty", sampling.frequency_penalty, -kLargest, kLargest);
  std::unordered_set<Token> biased;
  for (const auto& [token, bias] : sampling.logit_bias) {
    check_tokens({&token, 1}, vocabulary, "logit_bias");
    if (!biased.insert(token).second)
      fail(ErrorCode::kArgument, "logit_bias has the token id ", token, " twice");
    check_range("a logit_bias", bias, -std::numeric_limits<float>::infinity(), 1e30F);
  }
}

void check_stops(const RunOptions& options, const Vocabulary& vocabulary) {
  check_range("the number of stop strings", count_of(options.stop), 0, kMaxStops);
  for (const std::string& stop : options.stop) {
    check_range<std::size_t>("the bytes in a stop string", stop.size(), 1, kMaxStopBytes);
    std::string valid;
    Utf8Stream().push(stop, valid);
    if (valid != stop) fail(ErrorCode::kArgument, "a stop string must be valid UTF-8");
  }
  check_tokens(options.stop_token_ids, vocabulary, "stop_token_ids");
}

}  // namespace

void check_tokens(std::span<const Token> tokens, const Vocabulary& vocabulary, const char* what) {
  const auto stray =
      std::ranges::find_if(tokens, [&](Token id) { return !vocabulary.contains(id); });
  if (stray == tokens.end()) return;
  Token last = count_of(vocabulary.pieces) - 1;
  while (last > 0 && !vocabulary.contains(last)) --last;
  fail(ErrorCode::kArgument, what, " has the token id ", *stray,
       ", which is not in the vocabulary (0 to ", last, ")");
}

RunRules::RunRules(RunOptions options, const Vocabulary& vocabulary)
    : options_(std::move(options)), vocabulary_(&vocabulary) {
  check_sampling(options_.sampling, vocabulary);
  check_stops(options_, vocabulary);
  check_range("max_tokens", options_.max_tokens.value_or(0), 0, kAnyCount);
  check_range("min_tokens", options_.min_tokens, 0, options_.max_tokens.value_or(kAnyCount));
  check_range("top_logprobs", options_.top_logprobs, 0, kMaxTopLogprobs);
  std::ranges::sort(options_.stop_token_ids);
  if (options_.min_tokens == 0) return;
  allowed_early_ = vocabulary.mask;
  const auto ban = [&](Token token) { allowed_early_[token / 32] &= ~(1U << (token % 32)); };
  // Ignored end-of-sequence tokens end nothing, so there is no need to avoid them.
  if (!options_.ignore_eos) std::ranges::for_each(vocabulary.eos, ban);
  std::ranges::for_each(options_.stop_token_ids, ban);
}

bool RunRules::has_penalties() const {
  const SamplingOptions& sampling = options_.sampling;
  return sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 ||
         sampling.frequency_penalty != 0;
}

bool RunRules::may_stop(const Trace& trace) const {
  return count_of(trace.tokens) >= options_.min_tokens;
}

std::span<const std::uint32_t> RunRules::allowed(int tokens) const {
  if (tokens < options_.min_tokens) return allowed_early_;
  if (vocabulary_->has_gaps) return vocabulary_->mask;
  return {};
}

std::optional<FinishReason> RunRules::accept(Token token, float logprob, Trace& trace) const {
  const bool is_stop_token = std::ranges::binary_search(options_.stop_token_ids, token);
  if (is_stop_token) trace.text.cut();
  trace.add_sampled(token, logprob, *vocabulary_);
  trace.text.match_stops(may_stop(trace));
  if (!options_.ignore_eos && vocabulary_->is_eos(token)) return FinishReason::kEos;
  if (trace.text.stopped()) return FinishReason::kStop;
  return std::nullopt;
}

}  // namespace reasoning_core
