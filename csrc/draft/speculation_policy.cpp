#include "draft/speculation_policy.h"

#include <algorithm>
#include <cmath>

#include "base/numeric.h"
#include "draft/draft_tree.h"

namespace reasoning_core::draft {
namespace {

constexpr double kMeanRate = 1.0 / 32;
// A size of step that is never tried is never measured. So now and then rows go at a discount.
constexpr int kStepsBetweenDiscounts = 16;
constexpr double kDiscount = 0.7;
constexpr double kTrialShare = 0.01;
constexpr int kTrialPasses = 16;
constexpr double kLongShotWait = 8;  // Times as long, if even a perfect model seems not to pay.
constexpr double kFirstGuesses = 8;
constexpr double kGuessesRemembered = 256;
constexpr double kHighestAccuracy = 0.97;
constexpr double kUsualSaving = 1.0 / 3;  // Of a token's time.
constexpr double kPassesSaved = 0.7;  // By a suffix that is right. It makes another pass longer.
constexpr double kMarginToStay = 0.03;
constexpr double kMarginToStart = 0.1;
constexpr double kMarginRate = 0.03;
constexpr double kMarginDecay = 0.9995;

}  // namespace

double SpeculationPolicy::price(int base, double time_in_steps) const {
  return base * std::max(1.0, tokens_ / time_) * time_in_steps;
}

double SpeculationPolicy::row_price(int base, int drafts) const {
  const double time = target_.ratio(base + drafts + 1, base) - target_.ratio(base + drafts, base);
  return price(base, time) * (steps_ % kStepsBetweenDiscounts == 1 ? kDiscount : 1);
}

int SpeculationPolicy::rows_worth_it(int base, std::span<const float> chances) const {
  int best = 0;
  double profit = 0;
  double best_profit = 0;
  for (int row = 0; row < count_of(chances); ++row) {
    profit += chances[row] - row_price(base, row);
    if (profit <= best_profit) continue;
    best_profit = profit;
    best = row + 1;
  }
  return best;
}

double SpeculationPolicy::pass_price(int base, int rows) const {
  return steps_ == 0 ? 0 : price(base, model_.seconds(rows) / target_.seconds(base));
}

bool SpeculationPolicy::is_new() const { return guesses_ < kFirstGuesses; }

double SpeculationPolicy::accuracy() const {
  const double mends = std::max(0.0, mended_) / (misses_ + 1) + 0.5 / std::sqrt(misses_ + 1);
  return std::min(kHighestAccuracy, right_without_ + (1 - right_without_) * mends);
}

// Over plain decoding, with a chain of the best length for each run.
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
  const double passes = checks_chains_ ? 1 - right_without_ * kPassesSaved : 1;  // For one guess.
  const double pass_time = passes * model_.seconds(base) / target_.seconds(base);
  const double margin = margin_ + (in_use_ ? kMarginToStay : kMarginToStart);
  return best_rate(base, accuracy, pass_time) > (1 + margin) * best_rate(base, right_without_, 0);
}

bool SpeculationPolicy::any_model_could_pay(int base) const {
  return is_new() || pays_at(base, kHighestAccuracy);
}

// A tree is taken to go on for as long as it has gone, and for one usual run more.
bool SpeculationPolicy::catching_up_pays(int base, int rows, std::int64_t tokens,
                                         int tokens_left) const {
  const double to_come = static_cast<double>(tokens) + std::min(run_tokens_, 1.0 * tokens_left);
  return model_.seconds(rows) <= to_come * kUsualSaving * target_.seconds(base) / base;
}

bool SpeculationPolicy::start_trial(int base, int rows) {
  if (is_new()) return true;
  const double cost = model_.seconds(rows) + kTrialPasses * model_.seconds(1);
  if (trial_seconds_ < cost * (any_model_could_pay(base) ? 1 : kLongShotWait)) return false;
  trial_seconds_ = cost;
  // What was measured long ago must not outweigh the trial.
  const double kept = std::min(1.0, kTrialPasses / (misses_ + 1));
  misses_ *= kept;
  mended_ *= kept;
  return true;
}

void SpeculationPolicy::record_guess(bool right_without) {
  right_without_ += ((right_without ? 1 : 0) - right_without_) / kGuessesRemembered;
}

void SpeculationPolicy::record_guesses(bool right_with_model, bool right_without) {
  ++guesses_;
  if (right_with_model && right_without) return;
  const double kept = 1 - 1 / kGuessesRemembered;
  misses_ = misses_ * kept + (right_without ? 0 : 1);
  mended_ = mended_ * kept + (right_with_model ? 1 : 0) - (right_without ? 1 : 0);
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
  time_ += kMeanRate * (time - time_);
  const double tokens = 1 + 1.0 * accepted / base;
  tokens_ += kMeanRate * (tokens - tokens_);
  const double lost = with_model ? time - tokens / best_rate(base, right_without_, 0) : 0;
  margin_ = std::clamp(margin_ * kMarginDecay + kMarginRate * lost / time_, 0.0, 1.0);
}

}  // namespace reasoning_core::draft
