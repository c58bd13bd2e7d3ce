#include "engine/sampling_run.h"

#include <algorithm>

#include "base/hash.h"
#include "base/numeric.h"

namespace reasoning_core {
namespace {

std::unique_ptr<TokenCounts> count_path(const SamplingRun& run) {
  auto counts = std::make_unique<TokenCounts>();
  int position = 0;
  for (const Token token : RadixTree::path_tokens(run.cursor)) {
    counts->add(token, position++ >= run.parent->prompt_length);
  }
  return counts;
}

// A probe decodes greedily, whatever the run's own options are.
Sample describe_probe(const Vocabulary& vocabulary) {
  static const SamplingOptions kGreedy{.temperature = 0, .logit_bias = {}};
  Sample sample;
  sample.options = &kGreedy;
  if (vocabulary.has_gaps) sample.allowed = vocabulary.mask;
  return sample;
}

}  // namespace

Sample SamplingRun::describe_draw() {
  if (probe) return describe_probe(rules->vocabulary());
  if (rules->has_penalties() && !counts) counts = count_path(*this);
  const RunOptions& options = rules->options();
  Sample sample;
  sample.options = &options.sampling;
  sample.noise_key = hash_step(noise_seed, trace->path_hash);
  if (counts) sample.seen = counts->counts();
  sample.allowed = rules->allowed(count_of(trace->tokens));
  sample.entropy = options.signals;
  sample.top_logprobs = std::max(options.top_logprobs, options.signals ? kConfidenceTokens : 0);
  sample.processed = options.logprobs_mode == LogprobsMode::kProcessed;
  sample.top_processed = options.top_logprobs;
  sample.routed_experts = options.routed_experts;
  if (trace->thought.has_tokens_to_feed()) {
    sample.forced = trace->thought.next_token_to_feed();
  } else if (is_constrained_now()) {
    answer_mask = answer->allowed(*trace);
    sample.allowed = answer_mask;
  } else if (trace->must_answer()) {
    answer_mask = rules->allowed_in_answer(*trace);
    sample.allowed = answer_mask;
  }
  return sample;
}

Sample SamplingRun::describe_prompt_score(int position) const {
  Sample sample;
  sample.forced = parent->trace->tokens[position + 1];
  sample.top_logprobs = rules->options().prompt_logprobs.value_or(0);
  sample.routed_experts = rules->options().routed_experts;
  return sample;
}

bool SamplingRun::scores_prompt() const {
  const RunOptions& options = rules->options();
  const bool is_request = parent->tree->closes_with_run;
  return (options.prompt_logprobs || (options.routed_experts && is_request)) &&
         parent->trace->path_length > 1;
}

void SamplingRun::restart_scoring() {
  if (!scores_prompt() || !trace->tokens.empty() || probe) return;
  trace->prompt_logprobs.clear();
  trace->prompt_routed_experts = {};
  prompt_scores = next_output = 0;
}

bool SamplingRun::may_draft() const {
  return !trace->thought.has_tokens_to_feed() && !trace->must_answer() && !is_constrained_now();
}

}  // namespace reasoning_core
