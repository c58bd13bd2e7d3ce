// These fakes let tests run the real engine without a real model, and control each of its steps.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

#include "base/memory.h"
#include "support.h"

namespace reasoning_core::test {

// A FakeBackend is a model whose "KV" at each position is a hash of the tokens so far. Each row
// reads every position that it would attend to, so a page that is stale, missing or from another
// path changes the output. A test can pause the backend, and let steps through one at a time.
class FakeBackend final : public Backend {
 public:
  // If `host_pages` is above 0, the backend behaves like a GPU, in that the device's slots can be
  // reached only through a copier.
  explicit FakeBackend(int pages, int host_pages = 0, PartSizes parts = {})
      : parts_(parts),
        pages_(pages),
        host_pages_(host_pages),
        memory_(kPageAlignment * (pages + host_pages + staging_slots(kPageAlignment, true, true))) {
  }

  // These functions compute, without an engine, the token that an engine must sample after `path`,
  // and the log-probability that it must report for a token there.
  static Token expected_token(const Tokens& path, std::uint64_t seed, std::uint64_t index,
                              int alphabet);
  static float expected_logprob(const Tokens& path, Token token);

  BackendInfo info() const override {
    return {.device = "none",
            .arithmetic_id = "fake",
            .free_rows = free_rows,
            .pool_pages = pages_,
            .host_pages = host_pages_,
            .page_bytes = kPageAlignment,
            .parts = parts_};
  }
  std::byte* host_address(Slot slot) const override {
    return host_pages_ > 0 && slot < pages_ ? nullptr : page(slot);
  }
  std::unique_ptr<PageCopier> new_copier() const override;
  std::byte* page(Slot slot) const { return memory_.data() + slot * kPageAlignment; }
  void launch(const Step& step) override;
  StepResult& wait() override;
  void abandon() override { resume(); }

  // After pause(), each step stays in flight until finish_step() or resume() lets it through.
  void pause();
  void resume();
  bool in_flight();
  void finish_step();

  // A test may set the fields below only while the engine is idle or paused.
  //
  // Sampled tokens are below `alphabet`.
  int alphabet = 256;
  // If `script` is set, it chooses the token for each position in place of sampling.
  std::function<Token(int position)> script;
  // If `reply` is set, it chooses the token that follows a row. If it returns kNoToken, the script
  // or sampling chooses instead.
  std::function<Token(const Row&)> reply;
  // If this is set, it returns the entropy of the distribution for a position. That entropy is also
  // the first value of the final hidden state from which the position is sampled.
  std::function<float(int position)> entropy;
  std::function<void(const Step&)> on_step;
  int free_rows = 1024;
  // When the backend serves as a draft model, it ranks the greedy token first, except at the
  // positions for which `misses` returns true.
  std::function<bool(int position)> misses;
  // This backend's steps are held while `paused_with` is paused. A draft model points to its
  // target.
  FakeBackend* paused_with = this;
  // A hidden state is the path's hash, spread over this many floats. So a fake EAGLE head that is
  // fed the right hidden states always guesses right.
  static constexpr int kHiddenSize = 3;

 private:
  std::uint64_t read_path(const Step& step, const Row& row, int end) const;

  std::uint64_t state_of(const Step& step, int row) const;
  SampleResult serve(const Step& step, const Sample& sample) const;
  void hold_if_paused();

  std::uint64_t* kv(Slot slot) const;

  PartSizes parts_;
  int pages_, host_pages_;
  Mapping memory_;
  StepResult result_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool paused_ = false;
  bool held_ = false;
};

// FakeDrafting makes the speculative drafters for a FakeBackend. Their clock is simulated, and
// advances only when the target or the draft model runs a step.
struct FakeDrafting {
  enum class Model : std::uint8_t { kNone, kSmall, kHead };

  draft::Drafters make(FakeBackend* target);

  bool suffix = false;
  Model model = Model::kNone;
  int pages = 256;
  int window = 4096;
  // A small model may have parts of its own.
  PartSizes parts{};
  std::function<bool(int position)> misses{};
  std::function<double(int rows)> step_time = [](int /*rows*/) { return 1.0; };
  // A pass of the draft model takes this fraction of `step_time`.
  double pass_share = 0.001;

  // make() sets this to the draft model's backend, if there is a draft model.
  FakeBackend* backend = nullptr;
  std::shared_ptr<double> time = std::make_shared<double>();
  std::shared_ptr<int> model_rows = std::make_shared<int>();
};

// A FakeEngine is a real engine over a FakeBackend, with helpers that drive it step by step.
struct FakeEngine {
  explicit FakeEngine(int pages = 4096, const EngineOptions& options = {},
                      Vocabulary vocabulary = byte_vocabulary(), int context_length = 1 << 17);
  // The engine takes ownership of `backend`. `storage` must have been made for that backend.
  FakeEngine(FakeBackend* backend, std::unique_ptr<Storage> storage,
             const EngineOptions& options = {}, draft::Drafters drafters = {},
             Vocabulary vocabulary = byte_vocabulary());

  // Waits until a step is in flight or the engine has no work, and returns whether a step is in
  // flight. The backend must be paused.
  bool settle();
  // Lets one step through, and then returns the result of settle().
  bool step();
  void check_integrity() const;

  std::function<void()> while_settling = [] {};
  FakeBackend* backend;
  std::shared_ptr<EngineCore> core;
  Engine engine;
};

}  // namespace reasoning_core::test
