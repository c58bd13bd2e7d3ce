#include <utility>

#include "base/fail.h"
#include "engine/core.h"
#include "reasoning_core/engine.h"

namespace reasoning_core {
namespace {

void rethrow_failure(const RunState& run) {
  if (run.error) throw Error(*run.error);
}

// An ended run does not change, so it may be read without the lock.
void await_success(EngineCore& core, RunState& run) {
  auto lock = core.lock();
  run.progress.wait(lock, [&] { return run.ended; });
  rethrow_failure(run);
}

}  // namespace

Run::Run(std::shared_ptr<TreeOwner> tree, std::shared_ptr<RunState> run)
    : tree_(std::move(tree)), run_(std::move(run)) {}

bool Run::wait(std::chrono::milliseconds timeout, std::size_t tokens) const {
  // A longer wait would overflow the clock.
  constexpr std::chrono::milliseconds kLongest = std::chrono::years(10);
  const int streaming = tokens == kUntilEnd ? 0 : 1;
  auto lock = tree_->core().lock();
  if (timeout.count() <= 0) return run_->has_passed(tokens);
  run_->token_waiters += streaming;
  const bool passed = run_->progress.wait_for(lock, std::min(timeout, kLongest),
                                              [&] { return run_->has_passed(tokens); });
  run_->token_waiters -= streaming;
  return passed;
}

void Run::notify(std::shared_ptr<Notifier> notifier, std::uint64_t key, std::size_t tokens) const {
  if (!notifier) fail(ErrorCode::kArgument, "notify() needs a notifier");
  const auto lock = tree_->core().lock();
  if (run_->has_passed(tokens)) {
    notifier->post(key);
  } else {
    run_->watchers.push_back({std::move(notifier), key, tokens});
  }
}

Delta Run::read(ReadPosition& position) const {
  const auto lock = tree_->core().lock();
  Delta delta = run_->trace->read(position);
  // A failed run's last tokens are delivered first, and its error by the next read.
  if (run_->ended && delta.tokens.empty()) rethrow_failure(*run_);
  delta.last = run_->ended && !run_->error;
  return delta;
}

std::uint64_t Run::id() const { return run_->id; }

std::size_t Run::tokens() const {
  const auto lock = tree_->core().lock();
  return run_->trace->tokens.size();
}

Output Run::output() const {
  auto lock = tree_->core().lock();
  if (run_->ended) lock.unlock();
  return run_->trace->output();
}

Node Run::snapshot() const {
  if (!run_->as_sampling()) fail(ErrorCode::kArgument, "only sampling has snapshots");
  const auto lock = tree_->core().lock();
  if (run_->ended) return {tree_, run_->node};
  Trace trace = *run_->trace;
  trace.text.finish({}, true);
  return {tree_, &tree_->core().forest().add_node(*run_->parent, std::move(trace))};
}

void Run::land() const {
  SamplingRun* sampling = run_->as_sampling();
  if (!sampling) fail(ErrorCode::kArgument, "only sampling can land");
  const auto lock = tree_->core().lock();
  sampling->landing_requested = true;
}

void Run::cancel() const {
  if (tree_->core().in_forked_child()) return;
  const auto lock = tree_->core().lock_to_end_work();
  tree_->core().forest().cancel(*run_);
}

Node Run::node() const {
  await_success(tree_->core(), *run_);
  if (!run_->node) fail(ErrorCode::kArgument, "this run gives values, not a node");
  return {tree_, run_->node};
}

std::vector<float> Run::values() const {
  await_success(tree_->core(), *run_);
  return run_->values();
}

int Run::published_tokens() const {
  const auto* publishing = dynamic_cast<const PublishRun*>(run_.get());
  if (!publishing) fail(ErrorCode::kArgument, "only the run of a prefill() publishes tokens");
  await_success(tree_->core(), *run_);
  return publishing->published_tokens();
}

}  // namespace reasoning_core
