#include "decode/checks.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>
#include <variant>

#include "base/numeric.h"
#include "base/thread_pool.h"
#include "decode/text_decoder.h"

namespace reasoning_core {
namespace {

constexpr int kMaxStepRows = 4096;
constexpr int kMaxStops = 64;
constexpr int kMaxTopLogprobs = 1024;
constexpr int kMaxGovernors = 16;
constexpr int kMaxWindow = 65'536;
constexpr int kMaxNgram = 256;

bool is_valid_utf8(const std::string& text) {
  std::string valid;
  Utf8Stream().push(text, valid);
  return valid == text;
}

void check_sampling(const SamplingOptions& sampling, const Vocabulary& vocabulary) {
#define RC_CHECK(type, name, usual, lowest, highest) \
  check_range<type>(#name, sampling.name, lowest, highest);
  RC_SAMPLING_NUMBERS(RC_CHECK)
#undef RC_CHECK
  std::unordered_set<Token> biased;
  for (const auto& [token, bias] : sampling.logit_bias) {
    check_tokens({&token, 1}, vocabulary, "logit_bias");
    if (!biased.insert(token).second)
      fail(ErrorCode::kArgument, "logit_bias has the token id ", token, " twice");
    check_range("a logit_bias", bias, -std::numeric_limits<float>::infinity(), 1e30F);
  }
}

void check_stop(const std::string& stop) {
  check_range<std::size_t>("the bytes in a stop string", stop.size(), 1, kMaxStopBytes);
  if (!is_valid_utf8(stop)) fail(ErrorCode::kArgument, "a stop string must be valid UTF-8");
}

void check_path_step(const PathStep& step) {
  check_range("the path's limit", step.path_limit, 0, kAnyCount);
  check_range("the path's used tokens", step.path_used, 0, step.path_limit);
  check_range("a step's min_tokens", step.min_tokens, 0, kAnyCount);
  if (!step.end.empty()) check_stop(step.end);
}

void check_stops(const RunOptions& options, const Vocabulary& vocabulary) {
  check_range("the number of stop strings", count_of(options.stop), 0, kMaxStops);
  std::ranges::for_each(options.stop, check_stop);
  check_tokens(options.stop_token_ids, vocabulary, "stop_token_ids");
}

void check_fed(std::span<const Token> tokens, const Vocabulary& vocabulary, const char* what) {
  if (count_of(tokens) > kMaxFedTokens)
    fail(ErrorCode::kArgument, what, " has at most ", kMaxFedTokens, " tokens, got ",
         tokens.size());
  check_tokens(tokens, vocabulary, what);
  if (std::ranges::any_of(tokens, [&](Token token) { return vocabulary.is_eos(token); }))
    fail(ErrorCode::kArgument, what, " must not hold an end-of-sequence token");
}

void check_thinking(const Thinking& thinking, const Vocabulary& vocabulary) {
  check_range("the thinking budget", thinking.budget.value_or(0), 0, kAnyCount);
  check_range("the thinking minimum", thinking.minimum, 0, thinking.budget.value_or(kAnyCount));
  check_range("answer_tokens", thinking.answer_tokens.value_or(0), 0, kAnyCount);
  if (thinking.open) check_fed(*thinking.open, vocabulary, "the opening marker");
  if (thinking.close) check_fed(*thinking.close, vocabulary, "the closing marker");
  check_fed(thinking.lead_in, vocabulary, "lead_in");
  if (thinking.wrap_up) check_fed(*thinking.wrap_up, vocabulary, "wrap_up");
  check_fed(thinking.wait, vocabulary, "wait");
  if (thinking.minimum > 0 && thinking.wait.empty() && vocabulary.wait.empty())
    fail(ErrorCode::kArgument, R"(this vocabulary cannot spell "Wait", so a minimum needs `wait`)");
}

void check_constraint(const RunOptions& options, const Vocabulary& vocabulary) {
  if (vocabulary.eos.empty())
    fail(ErrorCode::kArgument,
         "this model has no end-of-sequence token to end a constrained answer");
  if (options.min_tokens > 0 || options.ignore_eos || !options.thinking.lead_in.empty()) {
    fail(ErrorCode::kArgument, "a schema or a grammar decides how the answer starts and ends, so ",
         "it cannot go with min_tokens, ignore_eos or a lead_in");
  }
}

void check_step(const std::string& step) {
  check_range<std::size_t>("the bytes in step", step.size(), 0, kMaxMarkerBytes);
}

struct GovernorCheck {
  void operator()(const LoopGovernor& loop) const { check_loop_governor(loop); }
  void operator()(const ConfidenceGovernor& governor) const {
    check_range("window", governor.window, 1, kMaxWindow);
    check_step(governor.step);
    int bounds = 0;
    for (const auto& bound :
         {governor.entropy_below, governor.entropy_trend_below, governor.confidence_above,
          governor.confidence_below, governor.confidence_trend_below}) {
      if (bound && std::isnan(*bound))
        fail(ErrorCode::kArgument, "a confidence governor's bound is NaN");
      bounds += bound ? 1 : 0;
    }
    if (bounds == 0) fail(ErrorCode::kArgument, "a confidence governor needs at least one bound");
  }
  void operator()(const AnswerProbe& probe) const {
    check_fed(probe.cue, vocabulary, "cue");
    if (probe.every) check_range("every", *probe.every, 1, kAnyCount);
    check_range("certainty", probe.certainty, 0.0, 1.0);
    check_range("agree", probe.agree, 1, kAnyCount);
    check_range("a probe's max_tokens", probe.max_tokens, 1, kMaxFedTokens);
  }
  void operator()(const ValueHead& head) const {
    if (count_of(head.weights) != spec.hidden_size) {
      fail(ErrorCode::kArgument, "the value head has ", head.weights.size(),
           " weights, but this model's hidden size is ", spec.hidden_size,
           ". Train one for this model.");
    }
    if (!std::isfinite(head.bias) ||
        !std::ranges::all_of(head.weights, [](float weight) { return std::isfinite(weight); })) {
      fail(ErrorCode::kArgument, "the value head's weights must be finite");
    }
    checked_layer(head.layer, spec);
    check_range("threshold", head.threshold, 0.0, 1.0);
    check_step(head.step);
  }

  const Vocabulary& vocabulary;
  const ModelSpec& spec;
};

template <class Kind>
void check_at_most_one(std::span<const Governor> governors, const char* name) {
  if (std::ranges::count_if(
          governors, [](const Governor& one) { return std::holds_alternative<Kind>(one); }) > 1)
    fail(ErrorCode::kArgument, "a run can have only one ", name);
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

void check_engine_options(const EngineOptions& options) {
  check_range("threads", options.threads.value_or(1), 1, kMaxThreads);
  check_range("prefill_chunk", options.prefill_chunk.value_or(1), 1, kMaxStepRows);
  if (options.kv_dtype == Precision::kInt4)
    fail(ErrorCode::kArgument,
         R"(kv_dtype must be "auto" or "int8", since only weights have int4)");
  check_range("max_queue", options.max_queue, 1, kAnyCount);
  check_range("max_batch", options.max_batch, 1, kMaxStepRows);
  check_range("the remote cache's timeout in seconds", options.remote_timeout_seconds, 0.01,
              3600.0);
  if (const auto& policy = options.load_policy) {
    check_range("the load policy's floor", policy->floor, 0, kAnyCount);
    check_range("the load policy's runs", policy->runs.value_or(1), 1, kAnyCount);
  }
}

void check_run_options(const RunOptions& options, const Vocabulary& vocabulary) {
  check_sampling(options.sampling, vocabulary);
  check_stops(options, vocabulary);
  check_thinking(options.thinking, vocabulary);
  check_range("max_tokens", options.max_tokens.value_or(0), 0, kAnyCount);
  check_range("min_tokens", options.min_tokens, 0, options.max_tokens.value_or(kAnyCount));
  check_range("top_logprobs", options.top_logprobs, 0, kMaxTopLogprobs);
  check_range("prompt_logprobs", options.prompt_logprobs.value_or(0), 0, kMaxTopLogprobs);
  if (options.step) check_path_step(*options.step);
  if (options.constraint) check_constraint(options, vocabulary);
}

void check_has_experts(const ModelSpec& spec) {
  if (spec.most_chosen() == 0)
    fail(ErrorCode::kArgument,
         "routed_experts needs a mixture of experts, and this model is dense");
}

void check_governors(std::span<const Governor> governors, const Vocabulary& vocabulary,
                     const ModelSpec& spec) {
  check_range("the number of governors", count_of(governors), 0, kMaxGovernors);
  check_at_most_one<LoopGovernor>(governors, "LoopGovernor");
  check_at_most_one<AnswerProbe>(governors, "AnswerProbe");
  for (const Governor& governor : governors) std::visit(GovernorCheck{vocabulary, spec}, governor);
}

void check_loop_governor(const LoopGovernor& governor) {
  check_range("ngram", governor.ngram, 1, kMaxNgram);
  check_range("window", governor.window, 1, kMaxWindow);
  if (governor.threshold > 0 && governor.threshold <= 1) return;
  fail(ErrorCode::kArgument, "threshold must be above 0 and at most 1, got ", governor.threshold);
}

void check_markers(const Markers& markers) {
  check_range<std::size_t>("the bytes in the opening marker", markers.open.size(), 0,
                           kMaxMarkerBytes);
  check_range<std::size_t>("the bytes in the closing marker", markers.close.size(), 1,
                           kMaxMarkerBytes);
  for (const std::string& marker : {markers.open, markers.close}) {
    if (!is_valid_utf8(marker)) fail(ErrorCode::kArgument, "a thinking marker must be valid UTF-8");
  }
  if (!markers.open.empty() && (markers.open.find(markers.close) != std::string::npos ||
                                markers.close.find(markers.open) != std::string::npos)) {
    fail(ErrorCode::kArgument, "neither thinking marker may hold the other, got \"", markers.open,
         "\" and \"", markers.close, '"');
  }
}

int checked_layer(int layer, const ModelSpec& spec) {
  check_range("layer", layer, -spec.layer_count() - 1, spec.layer_count());
  return layer < 0 ? layer + spec.layer_count() + 1 : layer;
}

}  // namespace reasoning_core
