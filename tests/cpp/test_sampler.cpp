#include <cmath>

#include "backend/cpu/sampler.h"
#include "base/hash.h"
#include "reference_model.h"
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
  const std::vector<double> shares = filtered(std::span(logits).first(kSize), options);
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
