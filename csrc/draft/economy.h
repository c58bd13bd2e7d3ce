#pragma once

#include <span>

#include "draft/step_cost.h"

namespace reasoning_core::draft {

// Whether work is worth its time. Time is priced in tokens, at the rate that recent steps reached,
// so work is done if it is expected to give more tokens than the same time would give otherwise.
//
// `base` is a step's rows without drafts.
class Economy {
 public:
  explicit Economy(int free_rows) : target_(free_rows), model_(free_rows) {}

  // The price of one more row, in a step that has `drafts` already.
  double row_price(int base, int drafts) const;
  // How many of these guesses to verify, which have the likeliest first.
  int rows_worth_it(int base, std::span<const float> chances) const;
  double pass_price(int base, int rows) const;

  // How often the best guess is right, with the draft model's help. It errs high while it is new.
  double accuracy() const;
  bool model_pays(int base) const { return pays_at(base, accuracy()); }
  // A model that does not pay is tried again on a small share of the time. Trying it would take
  // this many rows to catch up.
  bool may_start_trial(int base, int rows) const;
  bool trial_goes_on() const { return is_new() || trial_seconds_ > 0; }
  bool is_new() const;

  void record_guess(bool right_with_model, bool right_without);
  void record_pass(int rows, double seconds, bool is_trial);
  // `with_model` if it had caught up with every branch.
  void record_step(int base, int drafts, int accepted, double seconds, bool with_model);

 private:
  double price(int base, double time_in_steps) const;
  double best_rate(int base, double accuracy, double pass_time) const;
  bool pays_at(int base, double accuracy) const;

  StepCost target_, model_;
  int steps_ = 0;
  int last_base_ = 0;
  double pass_seconds_ = 0;  // Since the last step.
  // Recent means, each over that of the same step without drafts.
  double tokens_ = 1, time_ = 1;
  double guesses_ = 0, right_with_model_ = 0.5, right_without_ = 0;
  double trial_seconds_ = 0;
  double margin_ = 0;  // By which the model must promise to win. It rises when it does not deliver.
};

}  // namespace reasoning_core::draft
