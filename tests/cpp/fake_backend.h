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
        memory_(kPageAlignment * (pages + host_pages + staging_slots(kPageAlignment, true, true))) {
  }

  // What an engine must give after `path`, worked out without one.
  static Token expected_token(const Tokens& path, std::uint64_t seed, std::uint64_t index,
                              int alphabet);
  static float expected_logprob(const Tokens& path, Token token);

  BackendInfo info() const override {
    return {.device = "none",
            .arithmetic_id = "fake",
            .free_rows = free_rows,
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
  std::function<Token(const Row&)> reply;     // Replaces the script, unless it gives kNoToken.
  // Of the distribution for a position. It is also the first value of a tap there.
  std::function<float(int position)> entropy;
  std::function<void(const Step&)> on_step;
  int free_rows = 1024;
  // As a draft model, it has the greedy token first, unless this says to miss at a position.
  std::function<bool(int position)> misses;
  FakeBackend* paused_with = this;
  // A tap is the hash in this many floats, so a head that is fed the right ones is always right.
  static constexpr int kHiddenSize = 3;

 private:
  std::uint64_t read_path(const Step& step, const Row& row, int end) const;

  std::uint64_t state_of(const Step& step, int row) const;
  SampleResult serve(const Step& step, const Sample& sample) const;
  void hold_if_paused();

  std::uint64_t* kv(Slot slot) const;

  int pages_, host_pages_;
  Mapping memory_;
  StepResult result_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool paused_ = false;
  bool held_ = false;
};

// Drafters for a FakeBackend, on a clock that only steps move.
struct FakeDrafting {
  enum class Model : std::uint8_t { kNone, kSmall, kHead };

  draft::Drafters make(FakeBackend* target);

  bool suffix = false;
  Model model = Model::kNone;
  int pages = 256;
  int window = 4096;
  std::function<bool(int position)> misses{};
  std::function<double(int rows)> step_time = [](int /*rows*/) { return 1.0; };
  double pass_share = 0.001;  // Of that.

  FakeBackend* backend = nullptr;  // The model's.
  std::shared_ptr<double> time = std::make_shared<double>();
  std::shared_ptr<int> model_rows = std::make_shared<int>();
};

struct FakeEngine {
  explicit FakeEngine(int pages = 4096, const EngineOptions& options = {},
                      Vocabulary vocabulary = byte_vocabulary(), int context_length = 1 << 17);
  // It owns the backend. `storage` is made for that one.
  FakeEngine(FakeBackend* backend, std::unique_ptr<Storage> storage,
             const EngineOptions& options = {}, draft::Drafters drafters = {},
             Vocabulary vocabulary = byte_vocabulary());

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
