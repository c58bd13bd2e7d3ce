#pragma once

#include <cstdint>
#include <span>

#include "draft/step_cost.h"

namespace reasoning_core::draft {

// Whether work is worth its time. Time is priced in tokens, at the rate that recent steps reached,
// so work is done if it is expected to give more tokens than the same time would give otherwise.
//
// `base` is a step's rows without drafts.
class SpeculationPolicy {
 public:
  // `checks_chains` if one pass of the model can take a whole chain of the suffix drafter's.
  SpeculationPolicy(int free_rows, bool checks_chains)
      : target_(free_rows), model_(free_rows), checks_chains_(checks_chains) {}

  // The price of one more row, in a step that has `drafts` already.
  double row_price(int base, int drafts) const;
  // How many of these guesses to verify, which have the likeliest first.
  int rows_worth_it(int base, std::span<const float> chances) const;
  double pass_price(int base, int rows) const;

  // How often the best guess is right, with the draft model's help. It errs high while it is new.
  double accuracy() const;
  bool model_pays(int base) const { return !is_new() && pays_at(base, accuracy()); }
  bool any_model_could_pay(int base) const;
  // Whether the model would make up for these rows, in a tree that has generated `tokens` and a
  // run that may generate `tokens_left` more.
  bool catching_up_pays(int base, int rows, std::int64_t tokens, int tokens_left) const;
  // A model that does not pay is tried again, on a small share of the time. True if it may be now,
  // for a run that it is this many rows behind.
  bool start_trial(int base, int rows);
  bool trial_goes_on() const { return is_new() || trial_seconds_ > 0; }

  // The suffix drafter's best guess at any token, and both at one that the model was asked about.
  void record_guess(bool right_without);
  void record_guesses(bool right_with_model, bool right_without);
  void record_run(int tokens);
  void record_pass(int rows, double seconds, bool is_trial);
  // `with_model` if it had caught up with every run.
  void record_step(int base, int drafts, int accepted, double seconds, bool with_model);

 private:
  bool is_new() const;
  double price(int base, double time_in_steps) const;
  double best_rate(int base, double accuracy, double pass_time) const;
  bool pays_at(int base, double accuracy) const;

  StepCost target_, model_;
  bool checks_chains_;
  std::int64_t steps_ = 0;
  int last_base_ = 0;
  double pass_seconds_ = 0;  // Since the last step.
  // Recent means, each over that of the same step without drafts.
  double tokens_ = 1, time_ = 1;
  double run_tokens_ = 256;

  // The model is judged by the suffix drafter's misses, so text that repeats does not sway it.
  double right_without_ = 0;
  double guesses_ = 0, misses_ = 0;
  double mended_ = 0;  // Of those misses, less the hits that it spoilt.
  bool in_use_ = false;
  double margin_ = 0;  // By which the model must promise to win. It rises when it does not deliver.
  double trial_seconds_ = 0;
};

}  // namespace reasoning_core::draft
