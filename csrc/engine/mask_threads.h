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
// Each namespace has a line, which one thread serves at a time. The threads are started as they are
// needed, and yield the processor to the model. The engine's mutex guards everything here.
class MaskThreads {
 public:
  // `on_ready` is called with the mutex held, when a job can go on or has failed.
  MaskThreads(std::mutex& mutex, Forest& forest, std::function<void()> on_ready);

  // The job sits out the steps until its answer has its next mask.
  void request(const std::shared_ptr<Job>& job);
  bool busy() const { return !lines_.empty(); }
  // Most masks are quick, and a short wait for them keeps their runs in every step. A line that
  // was too slow once is not waited for again, until it has caught up.
  void wait(std::unique_lock<std::mutex>& lock, double seconds);
  // The caller must not have the mutex, and every job must have ended.
  void stop();

 private:
  struct Line {
    const Tenant* tenant;  // It is only compared.
    std::deque<std::shared_ptr<Job>> jobs{};
    bool is_served = false;
    bool is_late = false;
  };

  void serve();
  void make_mask(Job& job, std::unique_lock<std::mutex>& lock);

  std::mutex* mutex_;
  Forest* forest_;
  std::function<void()> on_ready_;
  std::list<Line> lines_;  // The one that was served last is at the end.
  std::condition_variable requested_;
  std::condition_variable line_done_;
  std::vector<std::thread> threads_;
  bool stopping_ = false;
};

}  // namespace reasoning_core
