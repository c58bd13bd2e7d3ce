#pragma once

#include <memory>
#include <utility>

#include "backend/backend.h"
#include "base/numeric.h"

namespace reasoning_core::test {

// Charged wraps a backend. Each step advances a simulated clock by a fixed cost, whatever its
// number of rows, so the engine finds every draft worth verifying.
class Charged final : public Backend {
 public:
  Charged(std::unique_ptr<Backend> inner, std::shared_ptr<double> time, double cost)
      : inner_(std::move(inner)), time_(std::move(time)), cost_(cost) {}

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
  StepResult& wait() override { return inner_->wait(); }
  std::byte* host_address(Slot slot) const override { return inner_->host_address(slot); }
  std::unique_ptr<PageCopier> new_copier() const override { return inner_->new_copier(); }

  int mirrors = 0;

 private:
  std::unique_ptr<Backend> inner_;
  std::shared_ptr<double> time_;
  double cost_;
};

}  // namespace reasoning_core::test
