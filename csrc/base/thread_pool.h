#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace reasoning_core {

constexpr int kMaxThreads = 1024;

// A ThreadPool runs parallel loops that may last only microseconds, such as the CPU backend's
// kernels.
//
// Each thread starts on its own contiguous share of the tasks, which keeps its reads sequential,
// and then steals what is left of the other shares. A loop waits only for the workers that have
// joined it, so a worker that the operating system descheduled before it could join delays nothing.
class ThreadPool {
 public:
  // Starts `threads` - 1 workers, because the thread that calls run() also works on the tasks.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for each task in [0, tasks), waits for the calls to finish, and
  // rethrows the first exception. `thread` is in [0, threads()). Only one thread may call run() at
  // a time.
  template <class Body>
  void run(int tasks, const Body& body) {
    dispatch(tasks, &body, [](const void* context, int task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

  // Works like run() if `worth_sharing` is true, and otherwise runs all the tasks on the calling
  // thread.
  template <class Body>
  void run_if(bool worth_sharing, int tasks, const Body& body) {
    if (worth_sharing) {
      run(tasks, body);
      return;
    }
    for (int task = 0; task < tasks; ++task) body(task, 0);
  }

 private:
  using Call = void (*)(const void* context, int task, int thread);
  // A Share is the range [next, end) of one thread's tasks that no thread has claimed yet.
  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  void dispatch(int tasks, const void* context, Call call);
  void work(int thread);
  void worker_loop(int thread);
  std::uint64_t await_loop_after(std::uint64_t loop);
  void stop();

  std::vector<Share> shares_;
  // This word packs the state of the current loop. Bits 32 to 63 are the loop's sequence number,
  // bit 31 is set while workers may still join the loop, and the lower bits count the workers
  // inside it.
  alignas(128) std::atomic<std::uint64_t> state_{0};
  const void* context_ = nullptr;
  Call call_ = nullptr;

  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace reasoning_core
