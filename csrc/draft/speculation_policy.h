#pragma once

#include <cstdint>
#include <span>

#include "draft/step_cost.h"

namespace reasoning_core::draft {

// Tells the Speculator whether a piece of speculative work, such as a draft's row or a pass of the
// draft model, is worth its time. The price of some time is the number of tokens that it would
// produce at the rate of recent steps. Work is worth doing if it is expected to gain more tokens
// than its price.
//
// Throughout, `base` is the number of rows that a step has without drafts, and "the model" is the
// draft model.
class SpeculationPolicy {
 public:
  // `free_rows` and the target's `costs` give StepCost its first estimate. `checks_chains` is true
  // if one pass of the model can take a whole chain of the suffix drafter's drafts, which a head
  // cannot.
  SpeculationPolicy(int free_rows, const ModelCosts& costs, bool checks_chains)
      : target_(free_rows, costs), model_(free_rows), checks_chains_(checks_chains) {}

  // Returns the price of one more row, in a step that already has `drafts` rows of drafts.
  double row_price(int base, int drafts) const;
  // Returns how many drafts to verify, given their acceptance probabilities in descending order.
  int rows_worth_it(int base, std::span<const float> probabilities) const;
  // Returns the price of a pass of the model that has this many rows.
  double pass_price(int base, int rows) const;

  // Estimates how often the best candidate is right when the model is used. The estimate is
  // optimistic while there are few measurements.
  double accuracy() const;
  // Returns whether drafting with the model is expected to be faster than with the suffix drafter
  // alone.
  bool model_pays(int base) const { return !is_new() && pays_at(base, accuracy()); }
  // Returns whether a model with this one's costs would pay if it were almost always right. It is
  // true while the model is new.
  bool any_model_could_pay(int base) const;
  // Returns whether the model would repay the `rows` that it needs to catch up with a run. The
  // run's tree has generated `tokens` so far, and the run may generate `tokens_left` more.
  bool catching_up_pays(int base, int rows, std::int64_t tokens, int tokens_left) const;
  // A model that does not pay is tried again now and then, on a small share of the time. Starts
  // such a trial and returns true, if enough time has been saved up for a run that the model is
  // `rows` behind.
  bool start_trial(int base, int rows);
  bool trial_goes_on() const { return is_new() || trial_seconds_ > 0; }

  // Records whether the suffix drafter's best candidate was right. It is called for every token.
  void record_suffix_prediction(bool suffix_was_right);
  // Records whether the best candidate was right with the model and without it, for a token that
  // the model was asked to predict.
  void record_model_prediction(bool right_with_model, bool suffix_was_right);
  // Records how many tokens a run had generated when it ended.
  void record_run(int tokens);
  void record_pass(int rows, double seconds, bool is_trial);
  // Records a step of the target. `with_model` is true if the model had caught up with every run in
  // the step.
  void record_step(int base, int drafts, int accepted, double seconds, bool with_model);

 private:
  // Returns whether too few of the model's predictions have been checked to judge it.
  bool is_new() const;
  // Converts a time, in units of a step without drafts, to tokens.
  double price(int base, double time_in_steps) const;
  // Returns the speed-up over plain decoding if each run drafts one chain of the best length.
  // `pass_time` is the drafting time for each token of the chain, in units of a step without
  // drafts.
  double best_rate(int base, double accuracy, double pass_time) const;
  bool pays_at(int base, double accuracy) const;

  StepCost target_, model_;
  bool checks_chains_;
  std::int64_t steps_ = 0;
  int last_base_ = 0;
  // The model's passes have taken this long since the last step.
  double pass_seconds_ = 0;
  // These are moving averages of a step's tokens and of its time, each divided by what the same
  // step would have had without drafts.
  double relative_tokens_ = 1, relative_time_ = 1;
  // This is a moving average of the tokens that a run generates.
  double run_tokens_ = 256;

  // This is a moving average of how often the suffix drafter's best candidate is right.
  double suffix_accuracy_ = 0;
  // This counts the model's predictions that have been checked.
  double predictions_ = 0;
  // This decaying count has the suffix drafter's misses among those predictions.
  double suffix_misses_ = 0;
  // This decaying count has the suffix drafter's misses that the model put right, less its hits
  // that the model spoilt.
  double net_corrections_ = 0;
  // This is true if the model ran for the last step, other than as a trial.
  bool in_use_ = false;
  // The model's predicted speed-up must exceed the suffix drafter's by this fraction, on top of a
  // fixed margin. The fraction rises when the model delivers less than the suffix drafter alone
  // would have.
  double margin_ = 0;
  // This much time has been saved up for trials, or is left of the current one.
  double trial_seconds_ = 0;
};

}  // namespace reasoning_core::draft
