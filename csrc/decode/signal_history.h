#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace reasoning_core {

// A SignalHistory computes means over the latest values of a per-token signal, such as entropy, for
// the ConfidenceGovernor. It keeps prefix sums in fixed point, so a mean is exactly the same
// wherever the history began. That lets a child run decide as its parent would have.
class SignalHistory {
 public:
  void add(float value) {
    sums_.push_back(sum_of_first(size()) +
                    std::llround(std::clamp(value * kScale, 0.0, kScale * kLargest)));
  }
  int size() const { return static_cast<int>(sums_.size()); }
  // Returns the mean of the `window` values that come before the last `skipped` values. The history
  // must have at least `window + skipped` values.
  double mean(int window, int skipped = 0) const {
    const int end = size() - skipped;
    return static_cast<double>(sum_of_first(end) - sum_of_first(end - window)) / kScale / window;
  }
  // Returns the mean of the last window minus the mean of the window before it.
  double trend(int window) const { return mean(window) - mean(window, window); }

 private:
  static constexpr double kScale = 1 << 24;
  static constexpr double kLargest = 1 << 12;

  std::int64_t sum_of_first(int count) const { return count == 0 ? 0 : sums_[count - 1]; }

  std::vector<std::int64_t> sums_;
};

}  // namespace reasoning_core
