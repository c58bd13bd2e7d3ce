#pragma once

#include <map>
#include <thread>

#include "fake_backend.h"

namespace reasoning_core::test {

// ManualTiers is a FakeEngine whose page transfers between tiers finish only when the test says so,
// and in random order. Its disk is a map in memory. A transfer overwrites its target with rubbish
// when it starts, and reads its source only when it finishes, so any use of either slot in between
// changes the output.
class ManualTiers : public FakeEngine {
 public:
  ManualTiers(int pages, int host_pages, int disk_pages, const EngineOptions& options = {},
              unsigned seed = 1, FakeDrafting drafting = {}, PartSizes parts = {})
      : ManualTiers(new FakeBackend(pages, host_pages, parts), new Storage(kPageAlignment),
                    disk_pages, options, seed, drafting) {}
  ManualTiers(const ManualTiers&) = delete;
  ManualTiers& operator=(const ManualTiers&) = delete;

  // An engine waits for its last writes when it closes, so the destructor has to finish them.
  ~ManualTiers() {
    {
      const auto lock = core->lock();
      core->forest().close_all();
    }
    backend->resume();
    finish_all_transfers();
  }

  int transfers_under_way(Route route) {
    take_new();
    return static_cast<int>(std::ranges::count(taken_, route, &Transfer::route));
  }

  void finish_some_transfers() {
    take_new();
    std::ranges::shuffle(taken_, random_);
    for (int count = below(random_, count_of(taken_) + 1); count > 0; --count) {
      carry(*taken_.back());
      mover_->finish({&taken_.back(), 1});
      taken_.pop_back();
    }
  }

  // Finishes transfers until the engine has had a round in which it found none to start. No run may
  // be in progress.
  void finish_all_transfers() {
    while (true) {
      finish_some_transfers();
      const auto lock = core->lock();
      if (core->is_at_rest()) return;
    }
  }

  // Lets steps and transfers finish until the run ends, and returns the run's node. The backend
  // must be paused.
  Node finish(const Run& run) {
    while (!run.wait({})) {
      while_settling();
      if (backend->in_flight()) backend->finish_step();
      std::this_thread::yield();
    }
    return run.node();
  }

  int disk_failures_in_100 = 0;
  FakeBackend* draft_backend;

 private:
  ManualTiers(FakeBackend* backend, Storage* storage, int disk_pages, const EngineOptions& options,
              unsigned seed, FakeDrafting& drafting)
      : FakeEngine(backend, with_disk(storage, disk_pages), options, drafting.make(backend)),
        draft_backend(drafting.backend),
        mover_(&storage->mover),
        random_(seed) {
    while_settling = [this] { finish_some_transfers(); };
    backend->pause();
  }

  static std::unique_ptr<Storage> with_disk(Storage* storage, int pages) {
    storage->index = DiskIndex(pages);
    return std::unique_ptr<Storage>(storage);
  }

  void take_new() {
    for (const Lane lane : {Lane::kHostToDevice, Lane::kDeviceToHost, Lane::kDisk, Lane::kDisk}) {
      for (Transfer* transfer : mover_->take(lane, 1 << 20)) {
        taken_.push_back(transfer);
        if (transfer->to != kNoSlot)
          std::fill_n(backend->page(transfer->to), kPageAlignment, std::byte{7});
      }
    }
  }

  void carry(Transfer& transfer) {
    const bool uses_disk = transfer.record != kNoRecord;
    std::byte* record = uses_disk ? disk_[transfer.record].data() : nullptr;
    transfer.succeeded = !uses_disk || below(random_, 100) >= disk_failures_in_100;
    if (!transfer.succeeded) return;
    std::copy_n(transfer.from == kNoSlot ? record : backend->page(transfer.from), kPageAlignment,
                transfer.to == kNoSlot ? record : backend->page(transfer.to));
  }

  Mover* mover_;
  std::mt19937 random_;
  Mover::Batch taken_;
  std::map<int, std::array<std::byte, kPageAlignment>> disk_;
};

inline void check_output(const Tokens& prompt, const Output& output, std::uint64_t index = 0) {
  Tokens path = prompt;
  for (const Token token : output.tokens) path.push_back(token);
  REQUIRE(!output.tokens.empty());
  path.pop_back();
  // The last token depends on all the KV before it, so checking that token checks the whole path.
  CHECK(output.tokens.back() == FakeBackend::expected_token(path, *output.seed, index, 256));
  CHECK(output.logprobs.back() == FakeBackend::expected_logprob(path, output.tokens.back()));
}

}  // namespace reasoning_core::test
