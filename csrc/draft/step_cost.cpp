#include "draft/step_cost.h"

#include <algorithm>
#include <cmath>

namespace reasoning_core::draft {
namespace {

// The exponents are learned by a Kalman filter that treats them as independent. The filter works on
// the logarithms of times and rows.
constexpr double kFirstVariance = 0.05;
constexpr double kDrift = 1e-4;
constexpr double kNoiseVariance = 0.005;
// Errors are clamped to this size, because a step that was interrupted says little about costs.
constexpr double kLargestError = 0.25;
constexpr double kLeastExponent = 0.02;
constexpr double kMostExponent = 2;
// The first steps are slow because they touch memory for the first time, so they do not change the
// exponents.
constexpr int kWarmUpSteps = 3;
constexpr double kLevelRate = 0.1;

// Returns how many times as many weights a step of so many rows reads as a step of one.
double reading(const ModelCosts& costs, double rows) {
  if (costs.routed_weights == 0) return 1;
  return (costs.weights_read_by(rows) + costs.head_weights) /
         (costs.active_weights() + costs.head_weights);
}

}  // namespace

// Each first exponent is a blend of that of the reading and that of the arithmetic, which is 1.
StepCost::StepCost(int free_rows, const ModelCosts& costs) {
  for (int i = 0; i < kSegments; ++i) {
    const double low = reading(costs, kKnots[i]);
    const double high = reading(costs, kKnots[i + 1]);
    const double of_reading = std::log(high / low) / std::log(1.0 * kKnots[i + 1] / kKnots[i]);
    const double load = 1.0 * kKnots[i] * kKnots[i + 1] / free_rows / free_rows / (low * high);
    exponents_[i] = std::max(0.05, (of_reading + load) / (1 + load));
  }
  variances_.fill(kFirstVariance);
  update_log_times();
}

void StepCost::update_log_times() {
  for (int i = 0; i < kSegments; ++i) {
    log_times_[i + 1] = log_times_[i] + exponents_[i] * std::log(1.0 * kKnots[i + 1] / kKnots[i]);
  }
}

double StepCost::log_time(int rows) const {
  const auto i = std::upper_bound(kKnots.begin() + 1, kKnots.end() - 1, rows) - kKnots.begin() - 1;
  return log_times_[i] + exponents_[i] * std::log(1.0 * rows / kKnots[i]);
}

double StepCost::ratio(int rows, int base) const {
  return std::exp(log_time(rows) - log_time(base));
}

double StepCost::seconds(int rows) const {
  return recorded_ == 0 ? 0 : std::exp(log_level_ + log_time(rows));
}

void StepCost::record(int rows, double seconds, bool like_last) {
  const double log_seconds = std::log(std::max(seconds, 1e-9));
  if (like_last && recorded_ > kWarmUpSteps && rows != last_rows_)
    learn_exponents(rows, log_seconds);
  const double level = log_seconds - log_time(rows);
  if (recorded_ <= kWarmUpSteps) {
    log_level_ = recorded_++ == 0 ? level : std::min(level, log_level_);
  } else {
    log_level_ += kLevelRate * std::clamp(level - log_level_, -1.0, 1.0);
  }
  last_rows_ = rows;
  last_log_seconds_ = log_seconds;
}

void StepCost::learn_exponents(int rows, double log_seconds) {
  std::array<double, kSegments> crossed{};
  double variance = kNoiseVariance;
  for (int i = 0; i < kSegments; ++i) {
    const auto within = [&](int count) { return std::clamp(count, kKnots[i], kKnots[i + 1]); };
    crossed[i] = std::log(1.0 * within(rows) / within(last_rows_));
    variance += crossed[i] * crossed[i] * variances_[i];
  }
  const double error =
      std::clamp(log_seconds - last_log_seconds_ - log_time(rows) + log_time(last_rows_),
                 -kLargestError, kLargestError);
  for (int i = 0; i < kSegments; ++i) {
    const double gain = variances_[i] * crossed[i] / variance;
    exponents_[i] = std::clamp(exponents_[i] + gain * error, kLeastExponent, kMostExponent);
    variances_[i] = std::min(kFirstVariance, variances_[i] * (1 - gain * crossed[i]) + kDrift);
  }
  update_log_times();
}

}  // namespace reasoning_core::draft
