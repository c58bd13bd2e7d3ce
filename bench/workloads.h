// This header declares the workloads of the C++ benchmark, their results, and the helpers that they
// share. Model workloads run a model on the CPU. Host workloads measure the engine's own overhead.
#pragma once

#include <cmath>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "base/fail.h"
#include "engine/core.h"
#include "limit_meter.h"
#include "profiled_device.h"
#include "reasoning_core/engine.h"

namespace reasoning_core::bench {

struct Settings {
  // This names a model's folder, or a config.json whose model gets random weights.
  std::filesystem::path model;
  // If this is set, a model with random weights keeps only so many of its last layers.
  std::optional<int> layers;
  EngineOptions engine;
  std::vector<std::string> workloads;
  int repeats = 5;
  // Each branch decodes this many tokens in each repeat.
  int tokens = 32;
  bool json = false;
};

// A Measurement describes one repeat of a workload, with the machine's limits as measured just
// before that repeat.
struct Measurement {
  double tokens = 0;
  double seconds = 0;
  // This is the least memory traffic that the workload needs: each step reads the dense weights
  // once, each expert that its rows chose once, and each page of KV once.
  double bytes = 0;
  double weight_bytes = 0;
  // A step read this share of the experts, on average.
  double experts_read = 0;
  double flops = 0;
  Limits limits;
  Profile profile{};
};

struct ModelResult {
  std::string workload;
  std::vector<Measurement> repeats;
};

struct HostResult {
  std::string name;
  double value;
  const char* unit;
};

// Runs the model workloads in turn within each repeat, so that drift in the machine's speed affects
// all of them alike.
std::vector<ModelResult> run_model_workloads(const Settings& settings, EngineInfo& info);
// run_host_workloads() and run_length_workloads() run the engine with a backend that does no
// arithmetic. The second measures how the cost of a token or a node grows with a thought or a tree.
std::vector<HostResult> run_host_workloads();
std::vector<HostResult> run_length_workloads();

// Returns a description of the model in which every token's text is the letter "x".
inline ModelDescription describe_without_tokenizer(const ModelSpec& spec) {
  ModelDescription model{spec, {}, {}};
  model.vocabulary.pieces.assign(spec.vocab_size, {"x", TokenKind::kText});
  model.vocabulary.finish();
  return model;
}

inline void keep_last_layers(ModelSpec& spec, int kept) {
  if (kept < spec.layer_count()) spec.layers.erase(spec.layers.begin(), spec.layers.end() - kept);
}

// With random weights, rows would all choose the same few experts. The embeddings are far smaller
// than the layers' outputs, which makes rows under one prompt nearly alike, and a random selection
// bias outweighs the scores. This makes the rows choose independently, which is the dearest case.
inline void spread_routes(ModelSpec& spec) {
  spec.embedding_multiplier = std::sqrt(static_cast<float>(spec.hidden_size * spec.layer_count()));
  for (LayerSpec& layer : spec.layers) {
    if (layer.experts()) layer.experts()->routing.selection_bias = false;
  }
}

inline std::vector<Token> random_tokens(std::mt19937& random, int count, int vocab_size) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % vocab_size);
  return tokens;
}

// Appends `count` children of `tokens` random tokens to each parent, and returns them. Siblings
// differ in their first token, so they share none of their own KV.
inline std::vector<Node> branch_out(const std::vector<Node>& parents, int count, int tokens,
                                    std::mt19937& random, int vocab_size) {
  std::vector<Node> children;
  const auto first = static_cast<int>(random() % vocab_size);
  for (const Node& parent : parents) {
    for (int child = 0; child < count; ++child) {
      std::vector<Token> own = random_tokens(random, tokens, vocab_size);
      own.front() = (first + child) % vocab_size;
      children.push_back(parent.append(own).node());
    }
  }
  return children;
}

inline RunOptions sampled(int tokens) {
  RunOptions options;
  options.max_tokens = tokens;
  options.sampling.top_p = 0.95F;
  options.sampling.temperature = 0.8F;
  return options;
}

// Waits for the runs to end, and throws kCapacity unless each produced exactly `tokens` tokens.
inline void finish_all(const std::vector<Run>& runs, int tokens) {
  for (const Run& run : runs) {
    if (run.node().output().usage.completion_tokens == tokens) continue;
    fail(ErrorCode::kCapacity, "the workload does not fit the context or the KV cache");
  }
}

}  // namespace reasoning_core::bench
