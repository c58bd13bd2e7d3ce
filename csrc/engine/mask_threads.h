#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/forest.h"

namespace reasoning_core {

// Makes the masks of constrained answers beside the model's steps, so that a slow grammar delays
// only the runs of its own namespace that need masks.
//
// Each namespace has a line of runs, which one thread serves at a time. The threads are started as
// they are needed, and yield the processor to the model. The engine's mutex guards everything here.
class MaskThreads {
 public:
  // `on_ready` is called with the mutex held, when a run can go on or has failed.
  MaskThreads(std::mutex& mutex, Forest& forest, std::function<void()> on_ready);

  // The run sits out the steps until its answer has its next mask.
  void request(SamplingRun& run);
  bool busy() const { return !lines_.empty(); }
  // Most masks are quick, and a short wait for them keeps their runs in every step. A line that
  // was too slow once is not waited for again, until it has caught up.
  void wait(std::unique_lock<std::mutex>& lock, double seconds);
  // The caller must not have the mutex, and every run must have ended.
  void stop();

 private:
  struct Line {
    // The tenant may be gone, so this pointer is only compared.
    const Tenant* tenant;
    std::deque<std::shared_ptr<SamplingRun>> runs{};
    bool is_served = false;
    bool is_late = false;
  };

  void serve();
  void make_mask(SamplingRun& run, std::unique_lock<std::mutex>& lock);

  std::mutex* mutex_;
  Forest* forest_;
  std::function<void()> on_ready_;
  // The line that was served last is at the end.
  std::list<Line> lines_;
  std::condition_variable requested_;
  std::condition_variable line_done_;
  std::vector<std::thread> threads_;
  bool stopping_ = false;
};

}  // namespace reasoning_core
