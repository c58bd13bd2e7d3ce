#include "engine/core.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <tuple>
#include <utility>

#include "base/fail.h"
#include "base/numeric.h"
#include "decode/checks.h"

namespace reasoning_core {
namespace {

constexpr std::chrono::seconds kLongestFlush{30};
// A step waits for masks for this share of the last step's time, and for these seconds at least.
constexpr double kShareOfStepForMasks = 0.125;
constexpr double kLeastSecondsForMasks = 0.002;

StepResult& run_unlocked(Backend& backend, const Step& step, std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  backend.launch(step);
  StepResult& result = backend.wait();
  lock.lock();
  return result;
}

}  // namespace

std::shared_ptr<EngineCore> EngineCore::create(ModelDescription model,
                                               std::unique_ptr<Backend> backend,
                                               const EngineOptions& options,
                                               std::unique_ptr<Storage> storage,
                                               draft::Drafters drafters) {
  check_engine_options(options);
  if (!storage) storage = open_storage(*backend);
  return {new EngineCore(std::move(model), std::move(backend), options, std::move(storage),
                         std::move(drafters)),
          [](EngineCore* core) {
            if (!core->in_forked_child()) delete core;
          }};
}

EngineCore::EngineCore(ModelDescription model, std::unique_ptr<Backend> backend,
                       const EngineOptions& options, std::unique_ptr<Storage> storage,
                       draft::Drafters drafters)
    : model_(std::move(model)),
      backend_(std::move(backend)),
      backend_info_(backend_->info()),
      precision_(options.weights),
      draft_precision_(options.draft_weights),
      threads_(options.threads),
      needs_fingerprint_(storage->uses_keys()),
      process_(::getpid()),
      warn_(or_stderr(options.on_warning)),
      cache_(backend_info_.pool_pages, backend_info_.host_pages, backend_info_.parts),
      storage_(std::move(storage)),
      tiers_(cache_, *storage_),
      forecast_(cache_, tiers_.capacity()),
      scheduler_(cache_, tiers_, forecast_,
                 {options.max_batch, options.prefill_chunk.value_or(backend_info_.prefill_chunk)}),
      speculator_(std::move(drafters), backend_info_.free_rows, backend_info_.costs),
      forest_(cache_, speculator_.model_cache(), scheduler_, model_.spec.context_length,
              options.max_queue),
      masks_(mutex_, forest_, [this] { rouse(); }),
      governors_(forest_, scheduler_, masks_, options.load_policy, model_.spec.context_length),
      drafts_(cache_, scheduler_, forest_, speculator_,
              options.max_batch + options.prefill_chunk.value_or(backend_info_.prefill_chunk)),
      features_(scheduler_, speculator_),
      outputs_(scheduler_, forest_, governors_, drafts_, features_, model_.final_norm) {
  storage_->mover.on_finish = [this] {
    const std::scoped_lock held(mutex_);
    rouse();
    quiet_.notify_all();
  };
  thread_ = std::thread([this] { serve(); });
}

EngineCore::~EngineCore() { close(); }

bool EngineCore::in_forked_child() const { return ::getpid() != process_; }

std::unique_lock<std::mutex> EngineCore::lock() {
  if (in_forked_child()) {
    fail(ErrorCode::kState, "this engine was made before the process forked, and its threads did ",
         "not come along. Make a new one in the child, or start workers with \"spawn\".");
  }
  return std::unique_lock(mutex_);
}

std::unique_lock<std::mutex> EngineCore::lock_for_work() {
  auto held = lock();
  if (closed_) fail(ErrorCode::kState, "the engine is closed");
  rouse();
  return held;
}

std::unique_lock<std::mutex> EngineCore::lock_to_end_work() {
  auto held = lock();
  if (!scheduler_.idle()) rouse();
  return held;
}

void EngineCore::rouse() {
  woken_ = true;
  work_.notify_one();
}

void EngineCore::close() {
  if (in_forked_child()) return;
  std::call_once(joined_, [this] {
    const std::scoped_lock control(control_mutex_);
    {
      const std::scoped_lock held(mutex_);
      closed_ = true;
      forest_.close_all();
      rouse();
    }
    backend_->abandon();
    speculator_.abandon();
    thread_.join();
    masks_.stop();
    storage_->close();
    backend_.reset();
    const std::scoped_lock held(mutex_);
    speculator_.close();
  });
}

void EngineCore::check_integrity() {
  cache_.check_integrity(storage_->mover.slots_held() + drafts_.slots_held());
  if (const RadixTree* cache = speculator_.model_cache())
    cache->check_integrity(speculator_.slots_held());
}

BackendInfo EngineCore::backend_info() const {
  if (in_forked_child()) return backend_info_;
  const std::scoped_lock held(info_mutex_);
  return backend_info_;
}

Stats EngineCore::stats() const {
  Stats stats;
  stats.paused = paused_ ? 1 : 0;
  stats.asleep = asleep_ ? 1 : 0;
  stats.page_tokens = kPageTokens;
  stats.page_bytes = static_cast<std::int64_t>(backend_info_.page_bytes);
  tiers_.report(stats);
  scheduler_.report(stats);
  forest_.report(stats);
  drafts_.report(stats);
  return stats;
}

void EngineCore::await_work(std::unique_lock<std::mutex>& lock) {
  const auto woken = [this] { return woken_; };
  const std::optional<double> seconds = tiers_.remote().seconds_until_due();
  if (seconds && !is_halted() && !no_weights_) {
    work_.wait_for(lock, std::chrono::duration<double>(*seconds), woken);
  } else {
    work_.wait(lock, woken);
  }
}

void EngineCore::serve() {
  std::unique_lock held(mutex_);
  while (!closed_) {
    await_work(held);
    woken_ = false;
    if (is_halted() || no_weights_) {
      tend_while_halted();
      continue;
    }
    is_stepping_ = true;
    try {
      run_step(held);
    } catch (const std::exception& error) {
      if (!held) held.lock();
      recover(error.what());
      woken_ = true;
    }
    drafts_.end_step();
    outputs_.end_step();
    tiers_.keep_spare(drafts_.slots_wanted());
    is_stepping_ = false;
    if (is_halted()) quiet_.notify_all();
  }
  finish_writing(held);
}

// Waits for the writes that are due, so that the next engine finds the pages of this one's last
// steps.
void EngineCore::finish_writing(std::unique_lock<std::mutex>& lock) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestFlush;
  try {
    do {
      woken_ = false;
      // A sleeping engine has no transfers, and must not start one into the pool that it freed.
      if (!asleep_) scheduler_.schedule();
    } while (tiers_.busy() && work_.wait_until(lock, deadline, [this] { return woken_; }));
    if (storage_->disk && !tiers_.busy_locally())
      storage_->disk->write_index(storage_->index.entries());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it costs only cached pages.
  }
  cache_.clear_cached();
}

// Runs need no drafts, so a failure here ends none.
void EngineCore::make_drafts(std::unique_lock<std::mutex>& lock) {
  try {
    drafts_.propose([&](Backend& backend, const Step& step) -> StepResult& {
      return run_unlocked(backend, step, lock);
    });
  } catch (const std::exception& error) {
    if (!lock) lock.lock();
    speculator_.give_up_model();
    if (!closed_)
      warn_(concat("drafting failed, and goes on without a draft model: ", error.what()));
  }
}

void EngineCore::run_step(std::unique_lock<std::mutex>& lock) {
  // These two let go of the mutex, so they cannot come between handing out slots and using them.
  masks_.wait(lock, std::max(kLeastSecondsForMasks, kShareOfStepForMasks * last_step_seconds_));
  make_drafts(lock);
  const double start = speculator_.now();
  scheduler_.schedule([this] { outputs_.request(); });
  if (const Step& step = scheduler_.step(); !step.is_empty()) {
    // Another round must follow, to start saving the pages that this step fills.
    woken_ = true;
    const int prefill_rows = scheduler_.is_prefilling() ? count_of(step.rows) : 0;
    StepResult& result = run_unlocked(*backend_, step, lock);
    last_step_seconds_ = speculator_.now() - start;
    tiers_.remote().note_prefill(prefill_rows, last_step_seconds_);
    outputs_.deliver(result);
    drafts_.record_step(last_step_seconds_);
  }
  // Otherwise nothing can happen until there is new work, a transfer ends or a mask is ready.
  if (outputs_.end_completed_runs() || (!scheduler_.idle() && !tiers_.busy() && !masks_.busy()))
    woken_ = true;
}

// A failed step's positions were counted as computed when it was built, so no KV can be trusted.
void EngineCore::recover(const char* cause) {
  const Error error(ErrorCode::kInternal, concat("a step of the model failed: ", cause));
  for (ScheduledRun* run : scheduler_.running()) {
    forest_.fail_run(*std::shared_ptr(shared_state_of(run)), error);
  }
  cache_.drop_all_kv();
}

TreeOwner::TreeOwner(std::shared_ptr<EngineCore> core, int priority)
    : core_(std::move(core)), state_(std::make_unique<TreeState>()) {
  state_->priority = priority;
}

// NOLINTNEXTLINE(bugprone-exception-escape): lock() throws only in a forked child.
TreeOwner::~TreeOwner() {
  if (core_->in_forked_child()) {
    // The parent may have been changing it at the moment of the fork.
    std::ignore = state_.release();
    return;
  }
  const auto held = core_->lock_to_end_work();
  core_->forest().close(*state_);
}

}  // namespace reasoning_core
