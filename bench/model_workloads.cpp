#include <cmath>
#include <cstdio>
#include <functional>
#include <numeric>
#include <sstream>

#include "backend/cpu/cpu_backend.h"
#include "backend/layers/device_backend.h"
#include "base/fail.h"
#include "model/checkpoint.h"
#include "model/checkpoint_tensors.h"
#include "model/costs.h"
#include "model/random_tensors.h"
#include "workloads.h"

namespace reasoning_core::bench {
namespace {

// So many children under each node of the level above, each with so many tokens.
struct Level {
  int children;
  int tokens;
};

struct Workload {
  std::string name;
  bool prefill = false;
  std::vector<Level> levels;  // The first is the prompt.
  std::vector<Node> parents;  // Of the last level, which each repeat makes afresh.
};

Workload parse_workload(const std::string& name) {
  std::istringstream text(name);
  std::string kind;
  Workload workload{name, false, {{1, 0}}, {}};
  bool valid = std::getline(text, kind, ':') && text >> workload.levels[0].tokens;
  while (valid && !text.eof()) {
    Level level{0, 1};
    valid = text.get() == '/' && text >> level.children &&
            (text.eof() || (text.get() == 'x' && text >> level.tokens));
    workload.levels.push_back(level);
  }
  workload.prefill = kind == "prefill" && workload.levels.size() == 1;
  valid = valid && std::ranges::all_of(workload.levels, [](const Level& level) {
            return level.children > 0 && level.tokens > 0 && level.tokens <= 1 << 24;
          });
  if (!valid || (!workload.prefill && kind != "decode")) {
    fail(ErrorCode::kArgument, "cannot read the workload \"", name, "\"; see --help");
  }
  if (!workload.prefill && workload.levels.size() == 1) workload.levels.push_back({1, 1});
  return workload;
}

// Returns the bytes of the weights that every step reads. An untied embedding is only looked up.
double dense_bytes(const Weights& weights, const EngineOptions& options) {
  const LoadPlan plan(weights, options);
  std::size_t bytes = 0;
  for (const auto& [linear, role, layer, routed] : list_matrices(weights)) {
    if (routed || role == MatrixRole::kEmbedding) continue;
    bytes +=
        cpu::packed_bytes(plan.encoding_of(*linear), linear->weight.rows, linear->weight.columns);
  }
  return static_cast<double>(bytes);
}

class ModelBench {
 public:
  explicit ModelBench(const Settings& settings) : tokens_(settings.tokens) {
    const bool real = std::filesystem::is_directory(settings.model);
    spec_ = read_model_spec(real ? settings.model / "config.json" : settings.model);
    if (settings.layers && real) fail(ErrorCode::kArgument, "--layers is only for a config.json");
    if (settings.layers) keep_last_layers(spec_, *settings.layers);
    if (!real) spread_routes(spec_);
    const Weights weights =
        real ? find_weights(spec_, *open_tensors(settings.model, spec_))
             : find_weights(spec_,
                            RandomTensors(1, DType::kBf16,
                                          spec_.quantisation.value_or(Quantisation{}).schemes));
    auto device = std::make_unique<ProfiledDevice>(
        spec_, cpu::settle_device(spec_, weights, settings.engine));
    device_ = device.get();
    auto backend = load_model(std::move(device), spec_, weights);
    engine_ = std::make_unique<Engine>(
        EngineCore::create(describe_without_tokenizer(spec_), std::move(backend), settings.engine));
    costs_ = ModelCosts(spec_);
    dense_bytes_ = dense_bytes(weights, settings.engine);
  }

  EngineInfo info() const { return engine_->info(); }

  Measurement run(Workload& workload) {
    return workload.prefill ? prefill(workload.levels[0].tokens) : decode(workload);
  }

 private:
  Measurement timed(const std::function<std::vector<Run>()>& start, int tokens_each) {
    Measurement measurement;
    device_->profile = {};
    device_->expert_bytes = device_->all_expert_bytes = 0;
    measurement.seconds = seconds_of([&] { finish_all(start(), tokens_each); });
    measurement.profile = device_->profile;
    measurement.weight_bytes = tokens_each * dense_bytes_ + device_->expert_bytes;
    measurement.experts_read = device_->expert_bytes / std::max(1.0, device_->all_expert_bytes);
    return measurement;
  }

  // Until the first token. The last layer is needed in full only at the last position.
  Measurement prefill(int tokens) {
    const Prompt prompt{random_tokens(random_, tokens, spec_.vocab_size)};
    RunOptions options;
    options.max_tokens = 1;
    Measurement measurement = timed([&] { return engine_->generate({&prompt, 1}, options); }, 1);
    engine_->clear_cache();
    const double for_each_token = 2 * costs_.active_weights() + costs_.mixing_flops(tokens / 2.0);
    const double last_layer_kv = 2 * costs_.kv_values / spec_.layer_count() * spec_.hidden_size;
    measurement.tokens = tokens;
    measurement.bytes = measurement.weight_bytes;
    measurement.flops =
        2 * costs_.head_weights +
        tokens * (for_each_token * (spec_.layer_count() - 1) / spec_.layer_count() + last_layer_kv);
    return measurement;
  }

  void grow_parents(Workload& workload) {
    const auto prompt = random_tokens(random_, workload.levels[0].tokens, spec_.vocab_size);
    workload.parents = {engine_->open_tree(prompt).node()};
    for (const Level& level : std::span(workload.levels).subspan(1, workload.levels.size() - 2)) {
      workload.parents =
          branch_out(workload.parents, level.children, level.tokens, random_, spec_.vocab_size);
    }
  }

  Measurement decode(Workload& workload) {
    if (workload.parents.empty()) grow_parents(workload);
    const Level last = workload.levels.back();
    const auto leaves =
        branch_out(workload.parents, last.children, last.tokens, random_, spec_.vocab_size);
    const double branches = count_of(leaves);
    Measurement measurement =
        timed([&] { return engine_->expand(leaves, 1, sampled(tokens_)); }, tokens_);
    measurement.tokens = branches * tokens_;
    for (const Node& leaf : leaves) leaf.prune();

    double depth = tokens_ / 2.0;
    double stored = depth * branches;
    double nodes = 1;
    for (const Level& level : workload.levels) {
      nodes *= level.children;
      depth += level.tokens;
      stored += nodes * level.tokens;
    }
    // Siblings share a window and a state at first, so the least that a step must read counts one.
    const double position_bytes =
        costs_.kv_values > 0 ? static_cast<double>(engine_->stats().page_bytes) / kPageTokens : 0;
    const double nearby_bytes = costs_.bytes_read_at(depth) - 2 * costs_.kv_values * depth;
    measurement.bytes =
        measurement.weight_bytes + tokens_ * (stored * position_bytes + nearby_bytes);
    measurement.flops = measurement.tokens * (2 * (costs_.active_weights() + costs_.head_weights) +
                                              costs_.mixing_flops(depth));
    return measurement;
  }

  int tokens_;
  ModelSpec spec_;
  ProfiledDevice* device_;
  std::unique_ptr<Engine> engine_;
  std::mt19937 random_{1};
  ModelCosts costs_;
  double dense_bytes_;
};

}  // namespace

std::vector<ModelResult> run_model_workloads(const Settings& settings, EngineInfo& info) {
  std::vector<Workload> workloads;
  std::vector<ModelResult> results;
  for (const std::string& name : settings.workloads) {
    workloads.push_back(parse_workload(name));
    results.push_back({name, {}});
  }
  ModelBench bench(settings);
  info = bench.info();
  LimitMeter meter(info.threads);
  for (Workload& workload : workloads) bench.run(workload);  // Builds the trees, and warms up.
  for (int repeat = 0; repeat < settings.repeats; ++repeat) {
    const Limits limits = meter.measure();
    for (std::size_t i = 0; i < workloads.size(); ++i) {
      results[i].repeats.push_back(bench.run(workloads[i]));
      results[i].repeats.back().limits = limits;
    }
  }
  return results;
}

}  // namespace reasoning_core::bench
