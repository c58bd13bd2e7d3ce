// A query is a run that asks the model about a node's path, and gives numbers in place of a node.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "backend/step.h"
#include "engine/run_state.h"

namespace reasoning_core {

// A query has one sample for each of its targets, which are tokens that it scores after the path.
class QueryRun : public RunState {
 public:
  const std::vector<Token>& targets() const { return targets_; }
  bool ends_once_computed() final { return true; }
  std::vector<float> values() const final { return values_; }

  // Returns the sample for the row at this position of the path.
  virtual Sample describe(int position) const {
    Sample sample;
    sample.forced = targets_[position + 1 - parent->trace->path_length];
    return sample;
  }
  virtual void add_taps(Step& /*step*/, int /*row*/) const {}
  // Takes one sample's result, and the hidden states that add_taps() asked for.
  virtual void receive(SampleResult& result, std::span<std::vector<float>> hidden) = 0;

 protected:
  explicit QueryRun(std::vector<Token> targets) : targets_(std::move(targets)) {}
  // A query about the path's last token gets that token's row by scoring any one token after it.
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

// Gives the hidden state of the path's last token, as it enters a layer.
class HiddenStateQuery final : public QueryRun {
 public:
  explicit HiddenStateQuery(int layer) : layer_(layer) {}

  void add_taps(Step& step, int row) const override { step.taps.push_back({row, layer_}); }
  void receive(SampleResult& /*result*/, std::span<std::vector<float>> hidden) override {
    values_ = std::move(hidden.front());
  }

 private:
  int layer_;
};

}  // namespace reasoning_core
