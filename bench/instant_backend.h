#pragma once

#include <atomic>

#include "backend/backend.h"
#include "backend/step_plan.h"
#include "model/spec.h"

namespace reasoning_core::bench {

constexpr int kVocabulary = 49152;

inline ModelSpec instant_spec() {
  ModelSpec spec;
  spec.vocab_size = kVocabulary;
  spec.context_length = 1 << 20;
  return spec;
}

// An InstantBackend runs no model, so that a benchmark can measure the engine's own overhead. It
// plans each step, and draws tokens from the sampling noise alone. It can be held in the middle of
// a step, which is where a real backend spends nearly all its time.
class InstantBackend final : public Backend {
 public:
  explicit InstantBackend(int pool_pages = 1 << 20, int host_pages = 0, PartSizes parts = {})
      : pool_pages_(pool_pages), host_pages_(host_pages), parts_(parts) {}

  BackendInfo info() const override {
    return {.device = "none",
            .arithmetic_id = "instant",
            .pool_pages = pool_pages_,
            .host_pages = host_pages_,
            .page_bytes = 1,
            .parts = parts_};
  }

  void launch(const Step& step) override {
    plan_.build(step, 64, 1);
    result_.samples.resize(step.samples.size());
    for (std::size_t i = 0; i < step.samples.size(); ++i) {
      result_.samples[i].token = static_cast<Token>(step.samples[i].noise_key % kVocabulary);
    }
  }

  StepResult& wait() override {
    // The thread may block only once it has said so, or the benchmark would wait for it forever.
    if (held) {
      waiting = true;
      held.wait(true);
      waiting = false;
    }
    return result_;
  }

  std::unique_ptr<PageCopier> new_copier() const override { return std::make_unique<Copier>(); }

  // While `held` is true, wait() blocks, and sets `waiting` to show that it does.
  std::atomic<bool> held{false};
  std::atomic<bool> waiting{false};

 private:
  struct Copier final : PageCopier {
    void copy(std::span<const PageCopy> /*copies*/) override {}
  };

  int pool_pages_, host_pages_;
  PartSizes parts_;
  StepPlan plan_;
  StepResult result_;
};

}  // namespace reasoning_core::bench
