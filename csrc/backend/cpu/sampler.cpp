#include "backend/cpu/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "backend/sampling.h"
#include "base/numeric.h"

namespace reasoning_core::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

float just_above(float value) { return std::nextafter(value, kInfinity); }

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocab_size)
    : kernels_(&kernels),
      vocab_size_(vocab_size),
      padded_size_(round_up(vocab_size, kRowPadding)) {}

void Sampler::run(const float* logits, const Sample& sample, SampleResult& result) {
  result = {};
  weights_.resize(padded_size_);
  const float peak = kernels_->max(logits, padded_size_);
  const float total = kernels_->softmax_weights(logits, padded_size_, peak, 1, weights_.data());
  if (!std::isfinite(peak) || !std::isfinite(total)) return;
  const auto logprob = [peak, log_total = std::log(total)](float logit) {
    return logit - peak - log_total;
  };
  if (sample.top_logprobs > 0) {
    select_best(logits, sample.top_logprobs);
    std::ranges::sort(best_, ranks_before);
    for (const auto [token, logit] : best_) result.top_logprobs.push_back({token, logprob(logit)});
  }
  if (sample.entropy) {
    result.entropy = std::log(total) +
                     kernels_->sum_of_gaps(logits, weights_.data(), padded_size_, peak) / total;
  }
  if (sample.all_logprobs) {
    result.all_logprobs.resize(vocab_size_);
    std::transform(logits, logits + vocab_size_, result.all_logprobs.begin(), logprob);
  }

  result.token = sample.forced;
  if (sample.forced == kNoToken) choose(logits, peak, total, sample, result);
  if (result.token < 0 || result.token >= vocab_size_) {
    result.token = kNoToken;
  } else if (sample.forced != kNoToken || !sample.processed) {
    result.logprob = logprob(logits[result.token]);
  }
}

template <class Logprob>
void Sampler::report_processed(const float* scores, const Sample& sample, const Logprob& logprob,
                               SampleResult& result) {
  result.logprob = logprob(result.token);
  if (sample.top_processed == 0) return;
  select_best(scores, sample.top_processed);
  for (const TokenLogprob& one : best_)
    result.top_processed.push_back({one.token, logprob(one.token)});
  std::ranges::sort(result.top_processed, ranks_before);
}

void Sampler::choose(const float* logits, float peak, float total_weight, const Sample& sample,
                     SampleResult& result) {
  const SamplingOptions& options = *sample.options;
  const float* scores = adjusted(logits, sample);
  if (scores != logits) peak = kernels_->max(scores, padded_size_);
  if (!std::isfinite(peak)) return;
  if (options.temperature < kGreedyBelow) {
    result.token = kernels_->find_from(scores, 0, padded_size_, peak);
    const auto logprob = [&](Token token) { return token == result.token ? 0 : -kInfinity; };
    if (sample.processed) report_processed(scores, sample, logprob, result);
    return;
  }
  if (scores != logits || options.temperature != 1) {
    total_weight = kernels_->softmax_weights(scores, padded_size_, peak, 1 / options.temperature,
                                             weights_.data());
  }
  const Filters filters = filters_for(total_weight, options);
  result.token = draw(filters, sample);
  if (!sample.processed || result.token < 0) return;
  const auto weight_from = [&](float floor) {
    return kernels_->sum_from(weights_.data(), padded_size_, floor);
  };
  float floor = filters.floor;
  if (options.top_p < 1)
    floor = nucleus_floor(floor, weights_[result.token], filters.nucleus, weight_from);
  const auto logprob = [&, log_total = std::log(weight_from(floor))](Token token) {
    if (weights_[token] < floor) return -kInfinity;
    return (scores[token] - peak) / options.temperature - log_total;
  };
  report_processed(scores, sample, logprob, result);
}

// The row may be shared, so changes go to a copy.
const float* Sampler::adjusted(const float* logits, const Sample& sample) {
  const auto& bias = sample.options->logit_bias;
  if (sample.seen.empty() && sample.allowed.empty() && bias.empty()) return logits;
  adjusted_.assign(logits, logits + padded_size_);
  for (const auto [token, count] : sample.seen) {
    adjusted_[token] = penalised(logits[token], count, *sample.options);
  }
  for (const auto& [token, amount] : bias) adjusted_[token] += amount;
  for (int word = 0; word < count_of(sample.allowed); ++word) {
    for (std::uint32_t banned = ~sample.allowed[word]; banned != 0; banned &= banned - 1) {
      adjusted_[word * 32 + std::countr_zero(banned)] = -kInfinity;
    }
  }
  return adjusted_.data();
}

Sampler::Filters Sampler::filters_for(float total_weight, const SamplingOptions& options) {
  float floor = kSmallestWeight;
  if (options.top_k > 0 && options.top_k < vocab_size_) {
    select_best(weights_.data(), options.top_k);
    floor = std::max(floor, std::ranges::max(best_, ranks_before).logprob);
    if (options.top_p < 1) total_weight = kernels_->sum_from(weights_.data(), padded_size_, floor);
  }
  return {.floor = std::max(floor, options.min_p), .nucleus = options.top_p * total_weight};
}

// A draw need not find the floor of top_p. If the winner is outside the nucleus, so is any lighter
// token, and the same race is run among the heavier ones.
Token Sampler::draw(const Filters& filters, const Sample& sample) const {
  const float* weights = weights_.data();
  float floor = filters.floor;
  while (true) {
    const Token winner = kernels_->draw(weights, padded_size_, floor, sample.noise_key);
    if (winner < 0 || sample.options->top_p >= 1 || weights[winner] == 1) return winner;
    floor = just_above(weights[winner]);
    if (kernels_->sum_from(weights, padded_size_, floor) < filters.nucleus) return winner;
  }
}

void Sampler::select_best(const float* values, int count) {
  best_.clear();
  float floor = -kInfinity;
  const auto trim = [&] {
    if (count_of(best_) <= count) return;
    std::ranges::nth_element(best_, best_.begin() + count - 1, ranks_before);
    best_.resize(count);
    floor = just_above(best_.back().logprob);
  };
  for (int i = 0; (i = kernels_->find_from(values, i, padded_size_, floor)) < vocab_size_; ++i) {
    best_.push_back({i, values[i]});
    if (count_of(best_) >= 2 * count + 32) trim();
  }
  trim();
}

}  // namespace reasoning_core::cpu
