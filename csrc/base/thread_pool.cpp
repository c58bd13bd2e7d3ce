#include "base/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

#include "base/fail.h"

namespace reasoning_core {
namespace {

constexpr std::uint64_t kOpen = std::uint64_t{1} << 31;
constexpr std::uint64_t kWorkersMask = kOpen - 1;
constexpr int kLoopShift = 32;
// A thread claims about this fraction of what is left of a share at a time. An atomic operation
// waits for all earlier stores, which can take as long as a small task.
constexpr int kClaimDivisor = 8;
// A worker spins for this long before it sleeps. That is longer than the gap between two steps of
// the model, so workers sleep only when the engine is idle.
constexpr std::chrono::microseconds kSpinTime{500};

// Spins for a few microseconds, and returns true as soon as `met()` holds. Otherwise it yields the
// core and returns false.
template <class Condition>
bool spin_once(const Condition& met) {
  for (int i = 0; i < 128; ++i) {
    if (met()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { worker_loop(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail(ErrorCode::kCapacity, "cannot start ", threads, " threads: ", error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int tasks, const void* context, Call call) {
  if (tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(context, task, 0);
    return;
  }
  context_ = context;
  call_ = call;
  const std::int64_t total = tasks;
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].next.store(static_cast<int>(total * thread / threads()),
                               std::memory_order_relaxed);
    shares_[thread].end = static_cast<int>(total * (thread + 1) / threads());
  }
  state_ = (((state_ >> kLoopShift) + 1) << kLoopShift) | kOpen;
  if (sleepers_ > 0) {
    const std::scoped_lock lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  state_ &= ~kOpen;
  while (!spin_once([this] { return (state_ & kWorkersMask) == 0; })) {
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::work(int thread) {
  try {
    for (int offset = 0; offset < threads(); ++offset) {
      Share& share = shares_[(thread + offset) % threads()];
      for (int seen = 0; (seen = share.next.load(std::memory_order_relaxed)) < share.end;) {
        const int count = 1 + (share.end - seen) / kClaimDivisor;
        const int first = share.next.fetch_add(count, std::memory_order_relaxed);
        for (int task = first; task < std::min(first + count, share.end); ++task)
          call_(context_, task, thread);
      }
    }
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
}

std::uint64_t ThreadPool::await_loop_after(std::uint64_t loop) {
  const auto changed = [&] { return (state_ >> kLoopShift) != loop || stopping_; };
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!spin_once(changed)) {
    if (std::chrono::steady_clock::now() < deadline) continue;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, changed);
    --sleepers_;
  }
  return state_;
}

void ThreadPool::worker_loop(int thread) {
  std::uint64_t loop = 0;
  while (!stopping_) {
    std::uint64_t state = await_loop_after(loop);
    while ((state & kOpen) != 0 && !state_.compare_exchange_weak(state, state + 1)) {
    }
    loop = state >> kLoopShift;
    if ((state & kOpen) == 0) continue;
    work(thread);
    --state_;
  }
}

}  // namespace reasoning_core
