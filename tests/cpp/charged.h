#pragma once

#include <memory>
#include <utility>

#include "base/numeric.h"
#include "wrapped_backend.h"

namespace reasoning_core::test {

// Charged wraps a backend. Each step advances a simulated clock by a fixed cost, whatever its
// number of rows, so the engine finds every draft worth verifying.
class Charged final : public WrappedBackend {
 public:
  Charged(std::unique_ptr<Backend> inner, std::shared_ptr<double> time, double cost)
      : WrappedBackend(std::move(inner)), time_(std::move(time)), cost_(cost) {}

  BackendInfo info() const override {
    BackendInfo info = inner_->info();
    info.free_rows = 1024;
    info.costs = {};
    return info;
  }
  void launch(const Step& step) override {
    *time_ += cost_;
    mirrors += count_of(step.mirrors);
    inner_->launch(step);
  }

  int mirrors = 0;

 private:
  std::shared_ptr<double> time_;
  double cost_;
};

}  // namespace reasoning_core::test
