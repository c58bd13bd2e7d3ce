#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

#include "base/memory.h"
#include "support.h"

namespace reasoning_core::test {

// A model whose "KV" is a hash of the tokens so far. Each row reads every position that it would
// attend to, so a page that is stale, missing or somebody else's changes the output. Steps can be
// let through one at a time.
class FakeBackend final : public Backend {
 public:
  // With `host_pages`, it is like a GPU: the device's slots can be reached only through a copier.
  explicit FakeBackend(int pages, int host_pages = 0)
      : pages_(pages),
        host_pages_(host_pages),
        memory_(kPageAlignment * (pages + host_pages + staging_pages(kPageAlignment))) {}

  // What an engine must give after `path`, worked out without one.
  static Token expected_token(const Tokens& path, std::uint64_t seed, std::uint64_t index,
                              int alphabet);
  static float expected_logprob(const Tokens& path, Token token);

  BackendInfo info() const override {
    return {.device = "none",
            .arithmetic_id = "fake",
            .pool_pages = pages_,
            .host_pages = host_pages_,
            .page_bytes = kPageAlignment};
  }
  std::byte* host_address(Slot slot) const override {
    return host_pages_ > 0 && slot < pages_ ? nullptr : page(slot);
  }
  std::unique_ptr<PageCopier> new_copier() const override;
  std::byte* page(Slot slot) const { return memory_.data() + slot * kPageAlignment; }
  void launch(const Step& step) override;
  StepResult& wait() override;
  void abandon() override { resume(); }

  // From now on a step stays in flight until it is let through.
  void pause();
  void resume();
  bool in_flight();
  void finish_step();

  // Set these while the engine is idle or paused.
  int alphabet = 256;
  std::function<Token(int position)> script;  // Replaces sampling.
  std::function<void(const Step&)> on_step;

 private:
  std::uint64_t read_path(const Step& step, const Row& row, int end) const;

  std::uint64_t* kv(Slot slot) const;

  int pages_, host_pages_;
  Mapping memory_;
  StepResult result_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool paused_ = false;
  bool held_ = false;
};

struct FakeEngine {
  explicit FakeEngine(int pages = 4096, const EngineOptions& options = {},
                      Vocabulary vocabulary = byte_vocabulary(), int context_length = 1 << 17);
  // It owns the backend. `storage` is made for that one.
  FakeEngine(FakeBackend* backend, std::unique_ptr<Storage> storage,
             const EngineOptions& options = {});

  // With a paused backend: waits until a step is in flight or there is no work. True if one is.
  bool settle();
  // Lets one step through, and settles.
  bool step();
  void check_integrity() const;

  std::function<void()> while_settling = [] {};
  FakeBackend* backend;
  std::shared_ptr<EngineCore> core;
  Engine engine;
};

}  // namespace reasoning_core::test
