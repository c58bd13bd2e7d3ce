// Times whole steps of an engine with random weights, with the host's clock.
#pragma once

#include <thread>

#include "backend/choose.h"
#include "backend/cuda/gpu.h"
#include "model/checkpoint.h"
#include "model/random_tensors.h"
#include "timing.h"
#include "workloads.h"

namespace reasoning_core::bench {

class StepTimer {
 public:
  StepTimer(const ModelSpec& spec, const EngineOptions& options, int repeats)
      : vocab_size_(spec.vocab_size), repeats_(repeats) {
    const RandomTensors tensors(1, DType::kBf16,
                                spec.quantisation.value_or(Quantisation{}).schemes);
    std::unique_ptr<Backend> backend =
        choose_backends(spec, find_weights(spec, tensors), options).target;
    backend_ = backend.get();
    engine_ = std::make_unique<Engine>(
        EngineCore::create(describe_without_tokenizer(spec), std::move(backend), options));
  }

  double decode(int roots, int depth, int branches, int tokens) {
    const std::vector<Node> prompts = open(roots, depth);
    check_exactness(prompts, branches, tokens);
    return time_leaves(prompts, branches,
                       [&](const std::vector<Node>& leaves) {
                         finish_all(engine_->expand(leaves, 1, sampled(tokens)), tokens);
                       }) /
           tokens;
  }

  // Branch i stops after i + 1 tokens, so no two steps have the same number of rows.
  double changing(int depth, int branches) {
    return time_leaves(
               open(1, depth), branches,
               [&](const std::vector<Node>& leaves) {
                 std::vector<Run> runs;
                 runs.reserve(branches);
                 engine_->pause();
                 for (int i = 0; i < branches; ++i)
                   runs.push_back(engine_->expand({&leaves[i], 1}, 1, sampled(i + 1)).front());
                 engine_->resume();
                 for (int i = 0; i < branches; ++i) finish_all({runs[i]}, i + 1);
               }) /
           branches;
  }

  // The mover's copier keeps the bus full in both directions, between slots that no run reaches.
  double beside_tiers(int depth, int branches, int tokens) {
    constexpr int kPairs = 4;
    const Slot host = backend_->info().pool_pages;
    std::vector<PageCopy> copies;
    for (int i = 0; i < 2 * kPairs; i += 2) {
      copies.push_back({host + i, host - 1 - i, kPageTokens});
      copies.push_back({host - 2 - i, host + i + 1, kPageTokens});
    }
    const std::unique_ptr<PageCopier> copier = backend_->new_copier();
    const std::jthread mover([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) copier->copy(copies);
    });
    return decode(1, depth, branches, tokens);
  }

  double prefill(int tokens) {
    return median_after_warming(repeats_, [&] {
      const Prompt prompt{random_tokens(random_, tokens, vocab_size_)};
      return seconds_of([&] { finish_all(engine_->generate({&prompt, 1}, sampled(1)), 1); });
    });
  }

  double prefill_beside(int depth, int tokens) {
    const Node root = open(1, depth).front();
    finish_all(engine_->expand({&root, 1}, 1, sampled(1)), 1);
    const Run deep = engine_->expand({&root, 1}, 1, sampled(tokens)).front();
    const double seconds = prefill(tokens);
    deep.cancel();
    return seconds;
  }

 private:
  std::vector<Node> open(int roots, int depth) {
    engine_->clear_cache();
    std::vector<Node> prompts;
    prompts.reserve(roots);
    for (int root = 0; root < roots; ++root)
      prompts.push_back(engine_->open_tree(random_tokens(random_, depth, vocab_size_)).node());
    return prompts;
  }

  template <class Body>
  double time_leaves(const std::vector<Node>& prompts, int branches, const Body& body) {
    return median_after_warming(repeats_, [&] {
      const auto leaves = branch_out(prompts, branches, 1, random_, vocab_size_);
      const double seconds = seconds_of([&] { body(leaves); });
      for (const Node& leaf : leaves) leaf.prune();
      return seconds;
    });
  }

  // The tests' models are tiny. This is the one check of results at a real size.
  void check_exactness(const std::vector<Node>& prompts, int branches, int tokens) {
    const auto leaves = branch_out(prompts, branches, 1, random_, vocab_size_);
    const std::vector<Run> runs = engine_->expand(leaves, 1, sampled(tokens));
    finish_all(runs, tokens);
    const Output decoded = runs.back().output();
    const std::vector<Token> fork = leaves.back().output().tokens;
    for (const Node& leaf : leaves) leaf.prune();
    const Node again = prompts.back().append(fork).node();
    if (again.score(decoded.tokens).values() != decoded.logprobs)
      fail(ErrorCode::kInternal, "decoding and prefill gave different bits for the same tokens");
    again.prune();
  }

  int vocab_size_;
  int repeats_;
  // The engine owns the backend.
  const Backend* backend_;
  std::unique_ptr<Engine> engine_;
  std::mt19937 random_{1};
};

}  // namespace reasoning_core::bench
