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

// Runs parallel loops that last microseconds.
//
// Each thread starts on its own contiguous share of the tasks, which keeps its reads sequential,
// and then takes what is left of the others'. A loop waits only for threads that joined it, so
// one that the kernel has descheduled holds nobody up.
class ThreadPool {
 public:
  // The thread that calls run() is one of the `threads`.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for each task in [0, tasks), and rethrows the first exception.
  // One caller at a time.
  template <class Body>
  void run(int tasks, const Body& body) {
    dispatch(tasks, &body, [](const void* context, int task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

  // The same, but on this thread alone unless the work is `worth_sharing`.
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
  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  void dispatch(int tasks, const void* context, Call call);
  void work(int thread);
  void serve(int thread);
  std::uint64_t await_loop_after(std::uint64_t loop);
  void stop();

  std::vector<Share> shares_;
  // The loop's number << 32 | whether it may still be joined << 31 | the workers inside it.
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
