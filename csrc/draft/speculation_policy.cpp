#include "draft/speculation_policy.h"

#include <algorithm>
#include <cmath>

#include "base/numeric.h"
#include "draft/draft_tree.h"

namespace reasoning_core::draft {
namespace {

constexpr double kMeanRate = 1.0 / 32;
// A size of step that is never tried is never measured. So in one step out of this many, rows are
// priced at a discount.
constexpr int kStepsBetweenDiscounts = 16;
constexpr double kDiscount = 0.7;
constexpr double kTrialShare = 0.01;
constexpr int kTrialPasses = 16;
// Trials are this many times rarer if even a perfect model seems not to pay.
constexpr double kUnpromisingWaitFactor = 8;
constexpr double kFirstPredictions = 8;
constexpr double kPredictionsRemembered = 256;
constexpr double kHighestAccuracy = 0.97;
// A draft model is assumed to save this share of each token's time.
constexpr double kUsualSaving = 1.0 / 3;
// A right draft from the suffix drafter saves this much of a pass. It is less than a whole pass,
// because the draft makes another pass longer.
constexpr double kPassesSaved = 0.7;
constexpr double kMarginToStay = 0.03;
constexpr double kMarginToStart = 0.1;
constexpr double kMarginRate = 0.03;
constexpr double kMarginDecay = 0.9995;

}  // namespace

double SpeculationPolicy::price(int base, double time_in_steps) const {
  return base * std::max(1.0, relative_tokens_ / relative_time_) * time_in_steps;
}

double SpeculationPolicy::row_price(int base, int drafts) const {
  const double time = target_.ratio(base + drafts + 1, base) - target_.ratio(base + drafts, base);
  return price(base, time) * (steps_ % kStepsBetweenDiscounts == 1 ? kDiscount : 1);
}

int SpeculationPolicy::rows_worth_it(int base, std::span<const float> probabilities) const {
  int best = 0;
  double profit = 0;
  double best_profit = 0;
  for (int row = 0; row < count_of(probabilities); ++row) {
    profit += probabilities[row] - row_price(base, row);
    if (profit <= best_profit) continue;
    best_profit = profit;
    best = row + 1;
  }
  return best;
}

double SpeculationPolicy::pass_price(int base, int rows) const {
  return steps_ == 0 ? 0 : price(base, model_.seconds(rows) / target_.seconds(base));
}

bool SpeculationPolicy::is_new() const { return predictions_ < kFirstPredictions; }

double SpeculationPolicy::accuracy() const {
  const double correction_rate =
      std::max(0.0, net_corrections_) / (suffix_misses_ + 1) + 0.5 / std::sqrt(suffix_misses_ + 1);
  return std::min(kHighestAccuracy, suffix_accuracy_ + (1 - suffix_accuracy_) * correction_rate);
}

double SpeculationPolicy::best_rate(int base, double accuracy, double pass_time) const {
  double best = pass_time > 0 ? 0 : 1;
  double tokens = 1;
  for (int depth = 1; depth <= DraftTree::kMostVerified; ++depth) {
    tokens = 1 + accuracy * tokens;
    best = std::max(best, tokens / (target_.ratio(base * (depth + 1), base) + depth * pass_time));
  }
  return best;
}

bool SpeculationPolicy::pays_at(int base, double accuracy) const {
  // The model needs this many passes for each token of a chain.
  const double passes = checks_chains_ ? 1 - suffix_accuracy_ * kPassesSaved : 1;
  const double pass_time = passes * model_.seconds(base) / target_.seconds(base);
  const double margin = margin_ + (in_use_ ? kMarginToStay : kMarginToStart);
  return best_rate(base, accuracy, pass_time) > (1 + margin) * best_rate(base, suffix_accuracy_, 0);
}

bool SpeculationPolicy::any_model_could_pay(int base) const {
  return is_new() || pays_at(base, kHighestAccuracy);
}

// A tree is assumed to generate as many tokens again as it has so far, and one typical run more.
bool SpeculationPolicy::catching_up_pays(int base, int rows, std::int64_t tokens,
                                         int tokens_left) const {
  const double to_come = static_cast<double>(tokens) + std::min(run_tokens_, 1.0 * tokens_left);
  return model_.seconds(rows) <= to_come * kUsualSaving * target_.seconds(base) / base;
}

bool SpeculationPolicy::start_trial(int base, int rows) {
  if (is_new()) return true;
  const double cost = model_.seconds(rows) + kTrialPasses * model_.seconds(1);
  if (trial_seconds_ < cost * (any_model_could_pay(base) ? 1 : kUnpromisingWaitFactor))
    return false;
  trial_seconds_ = cost;
  // Old measurements are scaled down, so that they do not outweigh the trial.
  const double kept = std::min(1.0, kTrialPasses / (suffix_misses_ + 1));
  suffix_misses_ *= kept;
  net_corrections_ *= kept;
  return true;
}

void SpeculationPolicy::record_suffix_prediction(bool suffix_was_right) {
  suffix_accuracy_ += ((suffix_was_right ? 1 : 0) - suffix_accuracy_) / kPredictionsRemembered;
}

void SpeculationPolicy::record_model_prediction(bool right_with_model, bool suffix_was_right) {
  ++predictions_;
  if (right_with_model && suffix_was_right) return;
  const double kept = 1 - 1 / kPredictionsRemembered;
  suffix_misses_ = suffix_misses_ * kept + (suffix_was_right ? 0 : 1);
  net_corrections_ =
      net_corrections_ * kept + (right_with_model ? 1 : 0) - (suffix_was_right ? 1 : 0);
}

void SpeculationPolicy::record_run(int tokens) {
  run_tokens_ += 4 * kMeanRate * (tokens - run_tokens_);
}

void SpeculationPolicy::record_pass(int rows, double seconds, bool is_trial) {
  model_.record(rows, seconds, true);
  pass_seconds_ += seconds;
  in_use_ = !is_trial;
  if (is_trial) trial_seconds_ = std::max(0.0, trial_seconds_ - seconds);
}

void SpeculationPolicy::record_step(int base, int drafts, int accepted, double seconds,
                                    bool with_model) {
  ++steps_;
  if (pass_seconds_ == 0) {
    trial_seconds_ += kTrialShare * seconds;
    in_use_ = false;
  }
  target_.record(base + drafts, seconds, std::exchange(last_base_, base) == base);
  const double time =
      target_.ratio(base + drafts, base) + std::exchange(pass_seconds_, 0) / target_.seconds(base);
  relative_time_ += kMeanRate * (time - relative_time_);
  const double tokens = 1 + 1.0 * accepted / base;
  relative_tokens_ += kMeanRate * (tokens - relative_tokens_);
  const double lost = with_model ? time - tokens / best_rate(base, suffix_accuracy_, 0) : 0;
  margin_ = std::clamp(margin_ * kMarginDecay + kMarginRate * lost / relative_time_, 0.0, 1.0);
}

}  // namespace reasoning_core::draft
