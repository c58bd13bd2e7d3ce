// The benchmarks use these helpers to time code and to summarise repeated measurements.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

namespace reasoning_core::bench {

template <class Body>
double seconds_of(const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

// Returns the median of what `measure` returns, after one call to warm up.
template <class Measure>
double median_after_warming(int repeats, const Measure& measure) {
  measure();
  std::vector<double> seconds(repeats);
  std::ranges::generate(seconds, measure);
  return median(seconds);
}

}  // namespace reasoning_core::bench
