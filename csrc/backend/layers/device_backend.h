#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "backend/layers/workspace.h"
#include "base/fail.h"
#include "base/numeric.h"

namespace reasoning_core {

// A Backend that runs some model on a Device. It plans each step and frames it, and a subclass
// supplies the model's forward pass.
template <Device D>
class DeviceBackend : public Backend {
 public:
  BackendInfo info() const final { return work_.device->info(); }
  StepResult& wait() final { return device().finish(); }
  void abandon() final { abandoned_ = true; }
  std::byte* host_address(Slot slot) const final { return work_.device->host_address(slot); }
  std::unique_ptr<PageCopier> new_copier() const final { return work_.device->new_copier(); }

  void launch(const Step& step) final {
    StepPlan& plan = work_.plan;
    plan.build(step, device().task_limits(), layer_count_);
    reserve(count_of(plan.rows), plan.sampled_rows);
    device().begin(plan);
    forward(plan);
    device().submit();
  }

  // Call this once, when the subclass has been constructed.
  void finish_loading() {
    device().finish_loading([this](int rows, int sampled_rows) { reserve(rows, sampled_rows); });
  }

 protected:
  DeviceBackend(std::unique_ptr<D> device, const ModelSpec& spec)
      : work_(std::move(device), spec), layer_count_(spec.layer_count()) {}

  // Makes room in every buffer for a step with so many rows.
  virtual void reserve(int rows, int sampled_rows) = 0;
  virtual void forward(const StepPlan& plan) = 0;

  Workspace<D>& work() { return work_; }
  D& device() { return *work_.device; }
  // A forward pass calls this between layers, so that closing an engine need not wait for a step.
  void check_not_abandoned() const {
    if (abandoned_) fail(ErrorCode::kState, "the engine was closed during a step");
  }

 private:
  Workspace<D> work_;
  int layer_count_;
  std::atomic<bool> abandoned_{false};
};

}  // namespace reasoning_core
