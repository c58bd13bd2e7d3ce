#include "backend/startup_check.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/dispatch.h"
#include "backend/fixed_parts.h"
#include "backend/formats.h"
#include "base/fail.h"
#include "base/hash.h"
#include "model/checkpoint.h"
#include "model/costs.h"
#include "model/random_tensors.h"

namespace reasoning_core {
namespace {

// The text has two spans and a ragged last page.
constexpr int kLength = kSpanTokens + 7;
constexpr int kLastPage = pages_for(kLength) - 1;
// With a first step of this size, the trial has steps of few rows, of some and of many.
constexpr int kFirstRows = 40;
constexpr int kCheckedRows = 3;
// A window of this size starts within a page, and crosses from one span into the next.
constexpr int kWindow = 45;
// The text's pages, and those of its forks and drafts, take this many slots.
constexpr int kTrialPages = kLastPage + 1 + kCheckedRows + 2;
// The tolerances are shares of the logits' spread. In int8, a key that differs slightly may round
// to another level, so more is allowed.
constexpr double kTolerance = 0.01;
constexpr double kInt8KvTolerance = 0.02;
constexpr double kBfloat16Tolerance = 0.04;

using Distributions = std::vector<std::vector<float>>;

// A group keeps a few more experts than are chosen from it, so that there still is a choice.
void shrink(ExpertsSpec& experts, int shards) {
  RoutingSpec& routing = experts.routing;
  routing.chosen = std::min(routing.chosen, 3);
  routing.groups = std::min(routing.groups, 3);
  routing.kept_groups = std::min(routing.kept_groups, std::max(1, routing.groups - 1));
  routing.experts = round_up(5, shards) * routing.groups;
  experts.size = 40;
  experts.shared_size = std::min(experts.shared_size, 24);
}

// The sizes of heads and latents stay, since they choose the kernels. Each shard needs a head.
LayerSpec shrunk(LayerSpec layer, int shards) {
  if (AttentionSpec* attention = layer.attention()) {
    const int group = std::min(attention->group_size(), 8);
    attention->kv_heads = std::min(attention->kv_heads, std::max(shards, 2));
    attention->heads = layer.latent() ? round_up(group, shards) : attention->kv_heads * group;
    if (attention->window) attention->window = std::min(*attention->window, kWindow);
    attention->kv_source.reset();
  }
  if (RecurrentSpec* recurrent = layer.recurrent()) {
    recurrent->value_heads = shards * std::min(recurrent->group_size(), 2);
    recurrent->key_heads = shards;
  }
  if (LatentAttentionSpec* latent = layer.latent())
    latent->query_rank = std::min(latent->query_rank, 48);
  if (ExpertsSpec* experts = layer.experts()) shrink(*experts, shards);
  if (MlpSpec* mlp = layer.mlp()) mlp->size = 136;
  return layer;
}

// The tiny model has one layer of each kind that the real one has, and two layers at least.
ModelSpec tiny_spec(const ModelSpec& real, int shards) {
  ModelSpec spec = real;
  spec.vocab_size = 200;
  // A smaller matrix would not be split.
  spec.hidden_size = shards > 1 ? 136 : 72;
  spec.context_length = kLength;
  spec.layers.clear();
  for (const LayerSpec& layer : real.layers) {
    if (std::ranges::count(spec.layers, shrunk(layer, shards)) == 0)
      spec.layers.push_back(shrunk(layer, shards));
  }
  if (spec.layers.size() == 1) spec.layers.push_back(shrunk(real.layers.front(), shards));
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

// A trial runs one fixed text on a backend, with its pages in the slots in reverse order.
class Trial {
 public:
  Trial(std::unique_ptr<Backend> backend, int vocab_size)
      : backend_(std::move(backend)),
        vocab_size_(vocab_size),
        parts_(backend_->info().parts, kTrialPages) {
    for (int page = 0; page <= kLastPage; ++page)
      step_.pages.push_back({kLastPage - page, page - 1});
    options_.temperature = 0.8F;
    options_.top_k = 40;
    options_.top_p = 0.7F;
  }

  // Returns the distributions of the last rows.
  Distributions run_all() {
    add_rows(0, kFirstRows, kLastPage);
    run();
    add_rows(kFirstRows, kLength, kLastPage);
    return run();
  }

  // Computes each of those rows again on a copy of the last page, as forks do, all in one step. So
  // each row has another place in its tiles, and goes through pages that it does not see.
  Distributions run_forks() {
    for (int position = kLength - 1; position >= kLength - kCheckedRows; --position) {
      const Slot slot = count_of(step_.pages);
      step_.copies.push_back({step_.pages[kLastPage].slot, slot, position % kPageTokens});
      step_.pages.push_back({slot, kLastPage - 1});
      add_rows(position, position + 1, slot);
    }
    Distributions backwards = run();
    std::ranges::reverse(backwards);
    return backwards;
  }

  // Computes the same rows as a draft tree, whose right path leaves a wrong one for a page of its
  // own.
  Distributions run_drafts() {
    constexpr int kRoot = kLength - kCheckedRows;
    const Slot wrong = count_of(step_.pages);
    const Slot right = wrong + 1;
    step_.copies.clear();
    for (const Slot slot : {wrong, right}) {
      step_.copies.push_back({step_.pages[kLastPage].slot, slot, kRoot % kPageTokens});
      step_.pages.push_back({slot, kLastPage - 1});
    }
    step_.mirrors.push_back({0, right});
    add_rows(kRoot, kRoot + 2, wrong);
    step_.rows.back().token = (step_.rows.back().token + 1) % vocab_size_;
    add_rows(kRoot + 1, kLength, right);
    for (int sample = 1; sample < count_of(step_.samples); ++sample) {
      const int parent = step_.samples[sample].parent = sample > 2 ? sample - 1 : 0;
      step_.samples[parent].forced = step_.rows[sample].token;
    }
    launch();
    const std::vector<SampleResult>& results = backend_->wait().samples;
    Distributions path;
    for (int sample = 0; sample >= count_of(path) && sample < count_of(results);
         sample = results[sample].next) {
      path.push_back(results[sample].all_logprobs);
    }
    return path;
  }

 private:
  void add_rows(int begin, int end, int last_page) {
    for (int position = begin; position < end; ++position) {
      const auto token = static_cast<Token>(hash_step(0, position) % vocab_size_);
      const int page = position / kPageTokens;
      step_.rows.push_back({token, position, page == kLastPage ? last_page : page, true});
      if (position < kLength - kCheckedRows) continue;
      Sample& sample = step_.samples.emplace_back();
      sample.row = count_of(step_.rows) - 1;
      sample.options = &options_;
      sample.noise_key = hash_step(1, position);
      sample.all_logprobs = true;
    }
  }

  void launch() {
    parts_.add_to(step_);
    backend_->launch(step_);
  }

  Distributions run() {
    launch();
    Distributions distributions;
    for (SampleResult& result : backend_->wait().samples) {
      check_draw(step_.samples[distributions.size()], result);
      distributions.push_back(std::move(result.all_logprobs));
    }
    step_.rows.clear();
    step_.samples.clear();
    return distributions;
  }

  std::unique_ptr<Backend> backend_;
  int vocab_size_;
  FixedParts parts_;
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

// Where two experts nearly tie, rounding may give a row another one than the CPU chose. That is no
// fault, and a fault would spoil every row. So a mixture is judged by its best row, and any other
// model by its worst.
double judged_error(const ModelSpec& spec, const Distributions& actual,
                    const Distributions& expected) {
  std::vector<double> errors;
  for (int row = 0; row < kCheckedRows; ++row) {
    errors.push_back(relative_error(actual[row], expected[row]));
    if (std::isnan(errors.back())) return errors.back();
  }
  return ModelCosts(spec).routed_weights > 0 ? std::ranges::min(errors) : std::ranges::max(errors);
}

double tolerance(const ModelSpec& spec, const EngineOptions& options) {
  if (multiplies_bfloat16(spec, options)) return kBfloat16Tolerance;
  return options.kv_dtype == Precision::kInt8 ? kInt8KvTolerance : kTolerance;
}

// Returns how far the backend is from the CPU with one set of weights.
double try_weights(const MakeBackend& make, const ModelSpec& spec, const EngineOptions& options,
                   int seed) {
  const Weights weights = find_weights(
      spec, RandomTensors(seed, DType::kBf16, spec.quantisation.value_or(Quantisation{}).schemes));
  EngineOptions small;
  small.weights = options.weights;
  small.kv_dtype = options.kv_dtype;
  small.operands = options.operands;
  small.threads = 1;
  small.host_cache_bytes = 0;
  // A GPU pads a head to less than four times the CPU's size.
  const PageLayout layout = cpu::page_layout(spec, KvFormat::kF16);
  small.kv_cache_bytes =
      std::max(std::size_t{4} << 20,
               4 * layout.page_bytes() * FixedParts(layout.parts(), kTrialPages).slots());
  small.prefill_chunk = kLength;
  small.max_batch = kCheckedRows;

  Trial trial(make(spec, weights, small), spec.vocab_size);
  const Distributions together = trial.run_all();
  // The CPU would round the activations of quantised weights, which a GPU does not.
  const Weights floats = as_rounded(weights, std::exchange(small.weights, Precision::kAuto));
  const Distributions expected =
      Trial(cpu::make_backend(spec, floats, cpu::settle_device(spec, floats, small)),
            spec.vocab_size)
          .run_all();
  const double error = judged_error(spec, together, expected);
  if (!std::isnan(error) && (trial.run_forks() != together || trial.run_drafts() != together)) {
    fail(ErrorCode::kDevice,
         "it failed the start-up check: a test model's logits depend on the batch");
  }
  return error;
}

}  // namespace

void check_against_cpu(const MakeBackend& make, int shards, const ModelSpec& real,
                       const EngineOptions& options) {
  const ModelSpec spec = tiny_spec(real, shards);
  // An earlier row's other expert may spoil all the checked rows, so a mixture gets more chances.
  const int chances = spec.most_chosen() > 0 ? 3 : 1;
  double error = 0;
  for (int seed = 1; seed <= chances; ++seed) {
    error = try_weights(make, spec, options, seed);
    if (error <= tolerance(spec, options)) return;
  }
  fail(ErrorCode::kDevice, "it failed the start-up check: a test model's logits differ from the ",
       "CPU's by ", error, " of their spread");
}

}  // namespace reasoning_core
