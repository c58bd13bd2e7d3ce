#include <utility>

#include "base/fail.h"
#include "engine/core.h"
#include "reasoning_core/engine.h"

namespace reasoning_core {
namespace {

void rethrow_failure(const Job& job) {
  if (job.error) throw Error(*job.error);
}

// An ended job does not change, so it may be read without the lock.
void await_success(EngineCore& core, Job& job) {
  auto lock = core.lock();
  job.progress.wait(lock, [&] { return job.ended; });
  rethrow_failure(job);
}

}  // namespace

Run::Run(std::shared_ptr<TreeOwner> tree, std::shared_ptr<Job> job)
    : tree_(std::move(tree)), job_(std::move(job)) {}

bool Run::wait(std::chrono::milliseconds timeout, std::size_t tokens) const {
  constexpr std::chrono::milliseconds kLongest = std::chrono::years(10);  // The clock's range.
  const int streaming = tokens == kUntilEnd ? 0 : 1;
  auto lock = tree_->core().lock();
  if (timeout.count() <= 0) return job_->has_passed(tokens);
  job_->token_waiters += streaming;
  const bool passed = job_->progress.wait_for(lock, std::min(timeout, kLongest),
                                              [&] { return job_->has_passed(tokens); });
  job_->token_waiters -= streaming;
  return passed;
}

void Run::notify(std::shared_ptr<Notifier> notifier, std::uint64_t key, std::size_t tokens) const {
  if (!notifier) fail(ErrorCode::kArgument, "notify() needs a notifier");
  const auto lock = tree_->core().lock();
  if (job_->has_passed(tokens)) {
    notifier->post(key);
  } else {
    job_->watchers.push_back({std::move(notifier), key, tokens});
  }
}

Delta Run::read(ReadPosition& position) const {
  const auto lock = tree_->core().lock();
  Delta delta = job_->trace->read(position);
  // A failed run's last tokens are delivered first, and its error by the next read.
  if (job_->ended && delta.tokens.empty()) rethrow_failure(*job_);
  delta.last = job_->ended && !job_->error;
  return delta;
}

std::uint64_t Run::id() const { return job_->id; }

std::size_t Run::tokens() const {
  const auto lock = tree_->core().lock();
  return job_->trace->tokens.size();
}

Output Run::output() const {
  auto lock = tree_->core().lock();
  if (job_->ended) lock.unlock();
  return job_->trace->output();
}

Node Run::snapshot() const {
  if (job_->kind != JobKind::kSample) fail(ErrorCode::kArgument, "only sampling has snapshots");
  const auto lock = tree_->core().lock();
  if (job_->ended) return {tree_, job_->node};
  Trace trace = *job_->trace;
  trace.text.finish({}, true);
  return {tree_, &tree_->core().forest().add_node(*job_->parent, std::move(trace))};
}

void Run::land() const {
  if (job_->kind != JobKind::kSample) fail(ErrorCode::kArgument, "only sampling can land");
  const auto lock = tree_->core().lock();
  job_->landing_requested = true;
}

void Run::cancel() const {
  if (tree_->core().in_forked_child()) return;
  const auto lock = tree_->core().lock_to_end_work();
  tree_->core().forest().cancel(*job_);
}

Node Run::node() const {
  await_success(tree_->core(), *job_);
  if (!job_->node) fail(ErrorCode::kArgument, "this run gives values, not a node");
  return {tree_, job_->node};
}

std::vector<float> Run::values() const {
  await_success(tree_->core(), *job_);
  return job_->values;
}

}  // namespace reasoning_core
