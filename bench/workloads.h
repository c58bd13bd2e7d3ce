#pragma once

#include <cstddef>
#include <filesystem>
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
  std::filesystem::path model;  // A folder, or a config.json to fill with random weights.
  EngineOptions engine;
  std::vector<std::string> workloads;
  int repeats = 5;
  int tokens = 32;  // Decoded by each branch in each repeat.
  bool json = false;
};

// One repeat of a workload, beside the limits measured just before it.
struct Measurement {
  double tokens = 0;
  double seconds = 0;
  double bytes = 0;  // The least that has to be read: the weights each step, and each page once.
  double weight_bytes = 0;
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

// The workloads alternate, so that drift falls on all of them alike.
std::vector<ModelResult> run_model_workloads(const Settings& settings, EngineInfo& info);
// These two run the engine round a backend that does no arithmetic.
std::vector<HostResult> run_host_workloads();
std::vector<HostResult> run_length_workloads();

// Every id is a letter of text.
inline ModelDescription describe_without_tokenizer(const ModelSpec& spec) {
  ModelDescription model{spec, {}, {}};
  model.vocabulary.pieces.assign(spec.vocab_size, {"x", TokenKind::kText});
  model.vocabulary.finish();
  return model;
}

inline std::vector<Token> random_tokens(std::mt19937& random, int count, int vocab_size) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % vocab_size);
  return tokens;
}

// `count` children of each parent, with `tokens` tokens each, that differ from their first.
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

// Waits for runs that must each give `tokens` tokens.
inline void finish_all(const std::vector<Run>& runs, int tokens) {
  for (const Run& run : runs) {
    if (run.node().output().usage.completion_tokens == tokens) continue;
    fail(ErrorCode::kCapacity, "the workload does not fit the context or the KV cache");
  }
}

}  // namespace reasoning_core::bench
