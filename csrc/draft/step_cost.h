#pragma once

#include <array>

#include "model/costs.h"

namespace reasoning_core::draft {

// Estimates how long a model's step takes as a function of its rows, from times that are measured
// while the model runs. SpeculationPolicy has one for the target and one for the draft model.
//
// The curve is piecewise linear on a log-log scale: between two knots, time is a power of the rows.
// The exponents are learned from how each step differs from the one before it. So a context that
// grows, or a machine that slows down, moves the curve's level but does not change its shape.
class StepCost {
 public:
  // Until there are measurements, time is assumed to be nearly flat up to about `free_rows` rows,
  // and nearly proportional to the rows beyond that. In a mixture even the first rows are not free,
  // since each may wake experts that the others did not. `costs` says how much more is then read.
  explicit StepCost(int free_rows, const ModelCosts& costs = {});

  // Returns the time of a step with `rows` rows, divided by the time of one with `base` rows.
  double ratio(int rows, int base) const;
  // Returns 0 until a step has been recorded.
  double seconds(int rows) const;
  // `like_last` is true if the step differs from the one before only in its number of rows. Only
  // such steps change the curve's shape.
  void record(int rows, double seconds, bool like_last);

 private:
  static constexpr std::array kKnots{1,  2,  3,  4,  5,  6,   7,   8,   10,  12,   16,   20,
                                     24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 16384};
  static constexpr int kSegments = kKnots.size() - 1;

  double log_time(int rows) const;
  void learn_exponents(int rows, double log_seconds);
  void update_log_times();

  // Each segment between two knots has an exponent, and a variance for the uncertainty of that
  // exponent.
  std::array<double, kSegments> exponents_{};
  std::array<double, kSegments> variances_{};
  // For each knot, this is the logarithm of its time divided by the time for one row.
  std::array<double, kKnots.size()> log_times_{};
  // This is the logarithm of the seconds for one row.
  double log_level_ = 0;
  int recorded_ = 0;
  int last_rows_ = 0;
  double last_log_seconds_ = 0;
};

}  // namespace reasoning_core::draft
