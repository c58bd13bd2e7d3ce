#pragma once

#include <memory>
#include <utility>

#include "backend/backend.h"

namespace reasoning_core::test {

// Passes every call on to another backend, so that a subclass can change only some of them.
class WrappedBackend : public Backend {
 public:
  explicit WrappedBackend(std::unique_ptr<Backend> inner) : inner_(std::move(inner)) {}

  BackendInfo info() const override { return inner_->info(); }
  void launch(const Step& step) override { inner_->launch(step); }
  StepResult& wait() override { return inner_->wait(); }
  void check_room(const Weights& weights, Precision precision) const override {
    inner_->check_room(weights, precision);
  }
  void replace_weights(const Weights& weights, Precision precision) override {
    inner_->replace_weights(weights, precision);
  }
  void sleep(bool keep_weights) override { inner_->sleep(keep_weights); }
  void wake() override { inner_->wake(); }
  std::byte* host_address(Slot slot) const override { return inner_->host_address(slot); }
  std::unique_ptr<PageCopier> new_copier() const override { return inner_->new_copier(); }

 protected:
  std::unique_ptr<Backend> inner_;
};

}  // namespace reasoning_core::test
