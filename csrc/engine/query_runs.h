// A query is a run that asks the model about a node's path, and gives numbers in place of a node.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "backend/step.h"
#include "base/numeric.h"
#include "engine/run_state.h"

namespace reasoning_core {

// A query extends the path by its targets. It may have a sample at each position from
// first_output() on, apart from the last.
class QueryRun : public RunState {
 public:
  const std::vector<Token>& targets() const { return targets_; }
  bool ends_once_computed() final { return true; }
  std::vector<float> values() const final { return values_; }
  void restart_scoring() final {
    values_.clear();
    next_output = first_output();
  }

  virtual int first_output() const { return parent->trace->path_length - 1; }
  virtual bool wants(int /*position*/) const { return true; }
  // Returns the sample for the row at this position. Unless a query scores its targets, any token
  // will do.
  virtual Sample describe(int /*position*/) const {
    Sample sample;
    sample.forced = 0;
    return sample;
  }
  virtual void add_taps(Step& /*step*/, int /*row*/) const {}
  // Takes one sample's result, and the hidden states that add_taps() asked for.
  virtual void receive(SampleResult& result, std::span<std::vector<float>> hidden) = 0;

 protected:
  explicit QueryRun(std::vector<Token> targets) : targets_(std::move(targets)) {}
  // A query about the path's last token gets that token's row by having any one token after it.
  QueryRun() : targets_{0} {}

  std::vector<float> values_;

 private:
  std::vector<Token> targets_;
};

// Gives the log-probability of each of some tokens, as a continuation of the path.
class ScoreQuery final : public QueryRun {
 public:
  explicit ScoreQuery(std::span<const Token> tokens)
      : QueryRun(std::vector(tokens.begin(), tokens.end())) {}

  Sample describe(int position) const override {
    Sample sample;
    sample.forced = targets()[position - first_output()];
    return sample;
  }
  void receive(SampleResult& result, std::span<std::vector<float>> /*hidden*/) override {
    values_.push_back(result.logprob);
  }
};

// Gives the log-probability of every token of the vocabulary, as the path's next one.
class NextLogprobsQuery final : public QueryRun {
 public:
  Sample describe(int position) const override {
    Sample sample = QueryRun::describe(position);
    sample.all_logprobs = true;
    return sample;
  }
  void receive(SampleResult& result, std::span<std::vector<float>> /*hidden*/) override {
    values_ = std::move(result.all_logprobs);
  }
};

// Gives the hidden states at some of the path's positions, which rise, as they enter a layer.
class HiddenStateQuery final : public QueryRun {
 public:
  HiddenStateQuery(int layer, std::vector<int> positions)
      : layer_(layer), positions_(std::move(positions)) {}

  int first_output() const override { return positions_.front(); }
  bool wants(int position) const override {
    return std::ranges::binary_search(positions_, position);
  }
  bool leaves_pages_cached() const override { return parent->tree->closes_with_run; }
  void add_taps(Step& step, int row) const override { step.taps.push_back({row, layer_}); }
  void receive(SampleResult& /*result*/, std::span<std::vector<float>> hidden) override {
    values_.insert(values_.end(), hidden.front().begin(), hidden.front().end());
  }

 private:
  int layer_;
  std::vector<int> positions_;
};

// Gives the experts of the position before each of the node's own tokens.
class RoutedExpertsQuery final : public QueryRun {
 public:
  RoutedExpertsQuery() : QueryRun(std::vector<Token>()) {}

  int first_output() const override {
    return std::max(0, parent->trace->path_length - count_of(parent->trace->tokens) - 1);
  }
  Sample describe(int position) const override {
    Sample sample = QueryRun::describe(position);
    sample.routed_experts = true;
    return sample;
  }
  void receive(SampleResult& result, std::span<std::vector<float>> /*hidden*/) override {
    values_.insert(values_.end(), result.routed_experts.ids.begin(),
                   result.routed_experts.ids.end());
  }
};

}  // namespace reasoning_core
