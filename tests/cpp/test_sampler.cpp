#include <cmath>
#include <numeric>

#include "backend/cpu/sampler.h"
#include "base/hash.h"
#include "support.h"

namespace reasoning_core::test {
namespace {

constexpr int kSize = 150;

std::vector<float> some_logits() {
  std::mt19937 random(5);
  std::vector<float> logits(round_up(kSize, cpu::kRowPadding), -INFINITY);
  for (int i = 0; i < kSize; ++i)
    logits[i] = static_cast<float>(below(random, 600'000)) * 1e-5F - 2;
  return logits;
}

std::vector<int> by_rank(const std::vector<float>& logits) {
  std::vector<int> order(kSize);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
  return order;
}

// The textbook way: sort, then cut.
std::vector<double> filtered(const std::vector<float>& logits, const SamplingOptions& options) {
  std::vector<int> order = by_rank(logits);
  if (options.top_k > 0) order.resize(options.top_k);
  const auto weight = [&](int token) {
    return std::exp((logits[token] - logits[order[0]]) / options.temperature);
  };
  double total = 0;
  for (const int token : order) total += weight(token);
  std::vector<double> shares(kSize);
  double kept = 0;
  for (const int token : order) {
    if (kept >= options.top_p * total || weight(token) < options.min_p) break;
    kept += shares[token] = weight(token);
  }
  for (double& share : shares) share /= kept;
  return shares;
}

SampleResult sample_once(const cpu::Kernels& kernels, const std::vector<float>& logits,
                         const Sample& sample) {
  SampleResult result;
  cpu::Sampler(kernels, kSize).run(logits.data(), sample, result);
  return result;
}

void check_distribution(const cpu::Kernels& kernels, const SamplingOptions& options) {
  constexpr int kDraws = 8000;
  const std::vector<float> logits = some_logits();
  std::vector<int> counts(kSize);
  Sample sample;
  sample.options = &options;
  for (int draw = 0; draw < kDraws; ++draw) {
    sample.noise_key = hash_step(1, draw);
    ++counts.at(sample_once(kernels, logits, sample).token);
  }
  const std::vector<double> shares = filtered(logits, options);
  double chi_square = 0;
  int cells = 0;
  for (int token = 0; token < kSize; ++token) {
    const double expected = shares[token] * kDraws;
    if (expected == 0) CHECK(counts[token] == 0);
    if (expected < 5) continue;
    chi_square += std::pow(counts[token] - expected, 2) / expected;
    ++cells;
  }
  REQUIRE(cells > 3);
  CHECK(chi_square < cells + 4 * std::sqrt(2.0 * cells));
}

TEST_CASE("draws follow the filtered distribution") {
  std::vector<SamplingOptions> cases(6);
  cases[1].temperature = 0.5F;
  cases[2].top_k = 9;
  cases[3].top_p = 0.4F;
  cases[4].min_p = 0.3F;
  cases[5] = {.temperature = 1.7F, .top_k = 60, .top_p = 0.7F, .min_p = 0.05F, .logit_bias = {}};
  for (const cpu::Kernels* kernels : all_kernels()) {
    for (std::size_t i = 0; i < cases.size(); ++i) {
      INFO(std::string(kernels->name), ", case ", i);
      check_distribution(*kernels, cases[i]);
    }
  }
}

TEST_CASE("penalties, bias and masks change the choice but not the log-probabilities") {
  const cpu::Kernels& kernels = cpu::chosen_kernels();
  const std::vector<float> logits = some_logits();
  const std::vector<int> order = by_rank(logits);
  SamplingOptions options;
  options.temperature = 0;
  Sample sample;
  sample.options = &options;
  sample.all_logprobs = true;
  sample.top_logprobs = 40;
  const SampleResult plain = sample_once(kernels, logits, sample);
  CHECK(plain.token == order[0]);
  REQUIRE(plain.top_logprobs.size() == 40);
  for (int rank = 0; rank < 40; ++rank) {
    CHECK(plain.top_logprobs[rank].token == order[rank]);
    CHECK(plain.top_logprobs[rank].logprob == plain.all_logprobs[order[rank]]);
  }

  const std::vector<TokenCount> seen{{order[0], 3}, {order[1], 0}};
  std::vector<std::uint32_t> allowed(ceil_div(kSize, 32), ~0U);
  const float lead = logits[order[0]] - logits[order[1]];
  int expected_rank = 1;
  sample.seen = seen;
  SUBCASE("presence spares the prompt") { options.presence_penalty = 5; }
  SUBCASE("frequency counts") { options.frequency_penalty = lead / 2; }
  SUBCASE("repetition covers the prompt") {
    options.repetition_penalty = 2;
    expected_rank = 2;
  }
  SUBCASE("bias") {
    options.logit_bias = {{order[99], 50}};
    expected_rank = 99;
  }
  SUBCASE("mask") {
    allowed[order[0] / 32] &= ~(1U << (order[0] % 32));
    sample.allowed = allowed;
  }
  const SampleResult changed = sample_once(kernels, logits, sample);
  CHECK(changed.token == order[expected_rank]);
  CHECK(changed.logprob == plain.all_logprobs[changed.token]);
}

TEST_CASE("logits that are not finite give no token") {
  const SamplingOptions options;
  Sample sample;
  sample.options = &options;
  for (const cpu::Kernels* kernels : all_kernels()) {
    for (const float poison : {NAN, INFINITY}) {
      for (const int place : {0, 77, kSize - 1}) {
        std::vector<float> logits = some_logits();
        logits[place] = poison;
        CHECK(sample_once(*kernels, logits, sample).token == kNoToken);
      }
    }
  }
}

}  // namespace
}  // namespace reasoning_core::test
