#include "engine/mask_threads.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

namespace reasoning_core {
namespace {

constexpr std::size_t kMostThreads = 16;

// On Linux a nice value belongs to one thread. Five more gives it a quarter of a contested core.
void yield_to_the_model() {
#ifdef __linux__
  const auto self = static_cast<id_t>(::gettid());
  ::setpriority(PRIO_PROCESS, self, ::getpriority(PRIO_PROCESS, self) + 5);
#endif
}

}  // namespace

MaskThreads::MaskThreads(std::mutex& mutex, Forest& forest, std::function<void()> on_ready)
    : mutex_(&mutex), forest_(&forest), on_ready_(std::move(on_ready)) {}

void MaskThreads::request(const std::shared_ptr<Job>& job) {
  const Tenant* tenant = job->cursor.page->tenant;
  auto line = std::ranges::find(lines_, tenant, &Line::tenant);
  if (line == lines_.end()) {
    if (threads_.size() <= lines_.size() && threads_.size() < kMostThreads)
      threads_.emplace_back([this] { serve(); });
    line = lines_.insert(lines_.begin(), {tenant});
    requested_.notify_one();
  }
  line->jobs.push_back(job);
  job->sits_out = true;
}

void MaskThreads::wait(std::unique_lock<std::mutex>& lock, double seconds) {
  const auto only_late_ones = [this] { return std::ranges::all_of(lines_, &Line::is_late); };
  if (only_late_ones()) return;
  line_done_.wait_for(lock, std::chrono::duration<double>(seconds), only_late_ones);
  for (Line& line : lines_) line.is_late = true;
}

void MaskThreads::stop() {
  {
    const std::scoped_lock held(*mutex_);
    stopping_ = true;
    requested_.notify_all();
  }
  for (std::thread& thread : threads_) thread.join();
  lines_.clear();
}

void MaskThreads::serve() {
  yield_to_the_model();
  std::unique_lock lock(*mutex_);
  while (!stopping_) {
    const auto line = std::ranges::find(lines_, false, &Line::is_served);
    if (line == lines_.end()) {
      requested_.wait(lock);
      continue;
    }
    line->is_served = true;
    make_mask(*line->jobs.front(), lock);
    line->is_served = false;
    line->jobs.pop_front();
    lines_.splice(lines_.end(), lines_, line);
    if (line->jobs.empty()) {
      lines_.pop_back();
      line_done_.notify_one();
    }
  }
}

void MaskThreads::make_mask(Job& job, std::unique_lock<std::mutex>& lock) {
  if (!job.ended) {
    std::optional<Error> failure;
    // The job may end meanwhile, and then lets go of its answer.
    std::shared_ptr<ConstrainedAnswer> answer = job.answer;
    lock.unlock();
    try {
      answer->make_mask();
    } catch (const Error& error) {
      failure = error;
    } catch (const std::exception& error) {
      failure.emplace(ErrorCode::kInternal, error.what());
    }
    answer.reset();
    lock.lock();
    job.sits_out = false;
    if (failure && !job.ended) forest_->fail_job(job, *failure);
  }
  on_ready_();
}

}  // namespace reasoning_core
