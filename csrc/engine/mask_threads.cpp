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

void MaskThreads::request(SamplingRun& run) {
  const Tenant* tenant = run.cursor.page->tenant;
  auto line = std::ranges::find(lines_, tenant, &Line::tenant);
  if (line == lines_.end()) {
    if (threads_.size() <= lines_.size() && threads_.size() < kMostThreads)
      threads_.emplace_back([this] { serve(); });
    line = lines_.insert(lines_.begin(), {tenant});
    requested_.notify_one();
  }
  line->runs.emplace_back(shared_state_of(&run), &run);
  run.sits_out = true;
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
    make_mask(*line->runs.front(), lock);
    line->is_served = false;
    line->runs.pop_front();
    lines_.splice(lines_.end(), lines_, line);
    if (line->runs.empty()) {
      lines_.pop_back();
      line_done_.notify_one();
    }
  }
}

void MaskThreads::make_mask(SamplingRun& run, std::unique_lock<std::mutex>& lock) {
  if (!run.ended) {
    std::optional<Error> failure;
    // The run may end meanwhile, and then lets go of its answer.
    std::shared_ptr<ConstrainedAnswer> answer = run.answer;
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
    run.sits_out = false;
    if (failure && !run.ended) forest_->fail_run(run, *failure);
  }
  on_ready_();
}

}  // namespace reasoning_core
