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

}  // namespace reasoning_core::bench
