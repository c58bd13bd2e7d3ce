#include "backend/startup_check.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/dispatch.h"
#include "base/fail.h"
#include "base/hash.h"
#include "model/random_tensors.h"

namespace reasoning_core {
namespace {

constexpr int kLength = kSpanPages * kPageTokens + 7;  // Two spans, and a ragged last page.
constexpr int kPages = pages_for(kLength);
constexpr int kFirstRows = 40;  // So that there are steps of one row, of some and of many.
constexpr int kCheckedRows = 3;
// Of the logits' spread. In int8, a key that differs slightly may round to another level.
constexpr double kTolerance = 0.01;
constexpr double kInt8KvTolerance = 0.02;

using Distributions = std::vector<std::vector<float>>;

ModelSpec tiny_spec(const ModelSpec& real) {
  ModelSpec spec = real;
  spec.vocab_size = 200;
  spec.hidden_size = 72;
  spec.mlp_size = 136;
  spec.layers = 2;
  spec.kv_heads = std::min(real.kv_heads, 2);
  spec.heads = spec.kv_heads * std::min(real.group_size(), 8);
  spec.layer_has_rope.assign(spec.layers, true);
  return spec;
}

void check_draw(const Sample& sample, const SampleResult& result) {
  std::vector<float> logits = result.all_logprobs;
  const int size = count_of(logits);
  logits.resize(round_up(size, cpu::kRowPadding), -std::numeric_limits<float>::infinity());
  SampleResult expected;
  if (size > 0) cpu::Sampler(cpu::chosen_kernels(), size).run(logits.data(), sample, expected);
  if (result.token != kNoToken && result.token == expected.token) return;
  fail(ErrorCode::kDevice,
       "it failed the start-up check: it did not draw the token that the CPU did");
}

// One fixed text, on pages in reverse order.
class Trial {
 public:
  Trial(std::unique_ptr<Backend> backend, int vocab_size)
      : backend_(std::move(backend)), vocab_size_(vocab_size) {
    for (int page = 0; page < kPages; ++page) step_.pages.push_back({kPages - 1 - page, page - 1});
    options_.temperature = 0.8F;
    options_.top_k = 40;
    options_.top_p = 0.7F;
  }

  // Computes positions [begin, end), and gives the distributions of those that are checked.
  Distributions run(int begin, int end) {
    step_.rows.clear();
    step_.samples.clear();
    for (int position = begin; position < end; ++position) {
      const auto token = static_cast<Token>(hash_step(0, position) % vocab_size_);
      step_.rows.push_back({token, position, position / kPageTokens, true});
      if (position < kLength - kCheckedRows) continue;
      Sample& sample = step_.samples.emplace_back();
      sample.row = position - begin;
      sample.options = &options_;
      sample.noise_key = hash_step(1, position);
      sample.all_logprobs = true;
    }
    backend_->launch(step_);
    step_.copies.clear();
    Distributions distributions;
    for (SampleResult& result : backend_->wait().samples) {
      check_draw(step_.samples[distributions.size()], result);
      distributions.push_back(std::move(result.all_logprobs));
    }
    return distributions;
  }

  Distributions run_all() {
    run(0, kFirstRows);
    return run(kFirstRows, kLength);
  }

  // The next run continues from a copy of the last page, as a fork does.
  void fork() {
    step_.copies.push_back({step_.pages.back().slot, kPages, kLength % kPageTokens - kCheckedRows});
    step_.pages.back().slot = kPages;
  }

 private:
  std::unique_ptr<Backend> backend_;
  int vocab_size_;
  SamplingOptions options_;
  Step step_;
};

double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  const double mean = std::accumulate(expected.begin(), expected.end(), 0.0) / count_of(expected);
  double error = 0;
  double spread = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    spread += std::pow(expected[i] - mean, 2);
  }
  return std::sqrt(error / spread);
}

}  // namespace

void check_against_cpu(const MakeBackend& make, const ModelSpec& real,
                       const EngineOptions& options) {
  const ModelSpec spec = tiny_spec(real);
  const Weights weights = find_weights(spec, RandomTensors(1));
  EngineOptions small;
  small.weights = options.weights;
  small.kv_dtype = options.kv_dtype;
  small.threads = 1;
  small.kv_cache_bytes = std::size_t{4} << 20;
  small.prefill_chunk = kLength;
  small.max_batch = kCheckedRows;

  Trial trial(make(spec, weights, small), spec.vocab_size);
  const Distributions together = trial.run_all();
  const Distributions expected =
      Trial(cpu::make_backend(spec, weights, cpu::settle_device(spec, weights, small)),
            spec.vocab_size)
          .run_all();
  const double tolerance = small.kv_dtype == Precision::kInt8 ? kInt8KvTolerance : kTolerance;
  trial.fork();
  for (int row = 0; row < kCheckedRows; ++row) {
    const double error = relative_error(together[row], expected[row]);
    if (!(error <= tolerance)) {
      fail(ErrorCode::kDevice,
           "it failed the start-up check: a test model's logits differ from the ", "CPU's by ",
           error, " of their spread");
    }
    const int position = kLength - kCheckedRows + row;
    if (trial.run(position, position + 1).front() != together[row]) {
      fail(ErrorCode::kDevice,
           "it failed the start-up check: a test model's logits depend on the batch");
    }
  }
}

}  // namespace reasoning_core
