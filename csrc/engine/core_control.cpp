// The half of EngineCore with which a trainer halts the steps, borrows the memory and replaces the
// weights. core.cpp has the loop over steps.
#include <chrono>
#include <future>
#include <limits>
#include <utility>

#include "base/fail.h"
#include "engine/core.h"

namespace reasoning_core {
namespace {

constexpr std::chrono::seconds kLongestWaitForTransfers{30};

// Runs `work` without the mutex, and has it again afterwards even if the work throws. The work has
// a thread of its own, since a backend makes its GPU the thread's current one.
template <class Work>
void off_the_mutex(std::unique_lock<std::mutex>& lock, const Work& work) {
  std::future<void> done = std::async(std::launch::async, work);
  lock.unlock();
  done.wait();
  lock.lock();
  done.get();
}

}  // namespace

std::pair<std::unique_lock<std::mutex>, std::unique_lock<std::mutex>>
EngineCore::lock_for_control() {
  // This first lock throws in a forked child, where the control mutex may be locked for ever.
  lock().unlock();
  std::unique_lock control(control_mutex_);
  return {std::move(control), lock_for_work()};
}

void EngineCore::await_step(std::unique_lock<std::mutex>& lock) {
  quiet_.wait(lock, [this] { return !is_stepping_ || !is_halted(); });
}

// Runs wait while the engine is halted. Otherwise they could wait for ever for weights, and so end.
void EngineCore::tend_while_halted() {
  if (scheduler_.idle()) return;
  if (no_weights_ && !is_halted()) forest_.fail_all_runs(*no_weights_);
  if (asleep_ && !paused_ && !std::exchange(warned_of_sleep_, true))
    warn_("a run was started while the engine is asleep, and waits until it is woken");
}

void EngineCore::pause() {
  auto held = lock_for_work();
  paused_ = true;
  await_step(held);
}

void EngineCore::resume() {
  const auto held = lock_for_work();
  paused_ = false;
  quiet_.notify_all();
}

void EngineCore::await_transfers(std::unique_lock<std::mutex>& lock) {
  const bool ended = quiet_.wait_for(lock, kLongestWaitForTransfers, [this] {
    tiers_.take_finished();
    return !tiers_.busy();
  });
  if (ended) return;
  fail(ErrorCode::kBusy, "the engine cannot sleep, since the disk or the remote cache has been ",
       "using its memory for ", kLongestWaitForTransfers.count(), " s");
}

void EngineCore::sleep(bool keep_weights) {
  auto [control, held] = lock_for_control();
  const bool was_asleep = std::exchange(asleep_, true);
  warned_of_sleep_ = true;
  await_step(held);
  try {
    await_transfers(held);
  } catch (const std::exception&) {
    asleep_ = was_asleep;
    rouse();
    throw;
  }
  warned_of_sleep_ = !scheduler_.idle();
  cache_.drop_all_kv();
  speculator_.drop_computed();
  if (!keep_weights) {
    no_weights_.emplace(ErrorCode::kState,
                        "the weights were freed by sleep(), so update_weights() must come first");
  }
  off_the_mutex(held, [this, keep_weights, draft = speculator_.model_backend()] {
    if (storage_->remote) storage_->remote->unregister_memory();
    backend_->sleep(keep_weights);
    if (draft) draft->sleep(true);
  });
}

void EngineCore::wake() {
  auto [control, held] = lock_for_control();
  if (!asleep_) return;
  if (no_weights_) throw Error(*no_weights_);
  off_the_mutex(held, [this, draft = speculator_.model_backend()] {
    if (draft) draft->wake();
    backend_->wake();
    if (storage_->remote) storage_->remote->register_memory();
  });
  asleep_ = false;
  rouse();
}

// Transfers may go on meanwhile. One that writes has an old key for old KV, in a slot that it keeps
// to its end, and one that reads has lost its block.
int EngineCore::replace_weights(NewWeights update) {
  auto [control, held] = lock_for_control();
  if (!update.version && forest_.weight_version() == std::numeric_limits<int>::max())
    fail(ErrorCode::kArgument, "the weights' version can rise no further, so give a version");
  const int version = update.version ? *update.version : forest_.weight_version() + 1;
  is_swapping_ = true;
  std::exception_ptr failure;
  try {
    await_step(held);
    off_the_mutex(held, [&] { backend_->check_room(*update.weights, precision_); });
    load_new_weights(update, held);
    model_.origin = std::move(update.origin);
    forest_.use_new_weights(version);
    if (update.mtp_head) load_new_head(*update.mtp_head, held);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  is_swapping_ = false;
  rouse();
  if (failure) std::rethrow_exception(failure);
  return version;
}

// The old weights are overwritten, so after a failure here the engine has none that it may use.
void EngineCore::load_new_weights(const NewWeights& update, std::unique_lock<std::mutex>& lock) {
  try {
    off_the_mutex(lock, [&] { backend_->replace_weights(*update.weights, precision_); });
    model_.final_norm.weights = update.weights->final_norm.floats();
    cache_.drop_all_kv_and_keys();
    speculator_.drop_computed();
  } catch (const std::exception& error) {
    no_weights_.emplace(ErrorCode::kState,
                        concat("the engine has no weights until an update ",
                               "succeeds, since one failed midway: ", error.what()));
    throw Error(*no_weights_);
  }
  no_weights_.reset();
  const std::scoped_lock held(info_mutex_);
  backend_info_ = backend_->info();
  storage_->set_model(backend_info_, update.fingerprint);
}

// Runs need no drafts, so a failure here does not fail the update.
void EngineCore::load_new_head(const Weights& head, std::unique_lock<std::mutex>& lock) {
  try {
    off_the_mutex(lock, [&, draft = speculator_.model_backend()] {
      draft->replace_weights(head, draft_precision_);
    });
  } catch (const std::exception& error) {
    speculator_.give_up_model();
    warn_(concat("the new MTP head did not load, so drafting goes on without it: ", error.what()));
  }
}

}  // namespace reasoning_core
