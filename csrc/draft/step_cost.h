#pragma once

#include <array>

namespace reasoning_core::draft {

// How long a model's step takes, by its rows, as measured while it runs.
//
// Time is a power of the rows between knots. The powers are learned from how one step differs from
// the one before, so a context that grows or a machine that slows down does not bend the curve.
class StepCost {
 public:
  // Until there are measurements, time starts to rise at about `free_rows`.
  explicit StepCost(int free_rows);

  // The time for `rows` over that for `base`.
  double ratio(int rows, int base) const;
  // 0 until a step has been recorded.
  double seconds(int rows) const;
  // `like_last` if only its number of rows sets it apart from the step before.
  void record(int rows, double seconds, bool like_last);

 private:
  static constexpr std::array kKnots{1,  2,  3,  4,  5,  6,   7,   8,   10,  12,   16,   20,
                                     24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 16384};
  static constexpr int kSegments = kKnots.size() - 1;

  double log_time(int rows) const;
  void learn_powers(int rows, double log_seconds);
  void sum_powers();

  std::array<double, kSegments> powers_{};
  std::array<double, kSegments> variances_{};
  std::array<double, kKnots.size()> log_times_{};  // Over that for one row.
  double log_level_ = 0;                           // Of the seconds for one row.
  int recorded_ = 0;
  int last_rows_ = 0;
  double last_log_seconds_ = 0;
};

}  // namespace reasoning_core::draft
