#include "engine/core.h"

#include <unistd.h>

#include <chrono>
#include <limits>
#include <tuple>
#include <utility>

#include "base/fail.h"
#include "base/hash.h"
#include "base/numeric.h"
#include "base/thread_pool.h"

namespace reasoning_core {
namespace {

constexpr int kMaxStepRows = 4096;
constexpr std::chrono::seconds kLongestFlush{30};

// Every sequence in the scheduler is a job that has not ended.
const std::shared_ptr<Job>& job_of(Sequence* sequence) {
  return *static_cast<Job*>(sequence)->place;
}

std::unique_ptr<TokenCounts> count_path(const Job& job) {
  auto counts = std::make_unique<TokenCounts>();
  int position = 0;
  for (const Token token : RadixTree::path_tokens(job.cursor)) {
    counts->add(token, position++ >= job.parent->prompt_length);
  }
  return counts;
}

Sample describe_draw(Job& job) {
  const RunRules& rules = *job.rules;
  if (rules.has_penalties() && !job.counts) job.counts = count_path(job);
  Sample sample;
  sample.options = &rules.options().sampling;
  sample.noise_key = hash_step(job.noise_seed, job.trace->path_hash);
  if (job.counts) sample.seen = job.counts->counts();
  sample.allowed = rules.allowed(*job.trace);
  sample.top_logprobs = rules.options().top_logprobs;
  return sample;
}

Sample describe_query(const Job& job, int position) {
  Sample sample;
  sample.forced = job.targets[position + 1 - job.parent->trace->path_length];
  sample.all_logprobs = job.kind == JobKind::kNextLogprobs;
  return sample;
}

}  // namespace

void EngineCore::check_options(const EngineOptions& options) {
  const auto check = [](const char* name, std::optional<int> value, int most) {
    if (value && (*value < 1 || *value > most)) {
      fail(ErrorCode::kArgument, name, " must be from 1 to ", most, ", got ", *value);
    }
  };
  check("threads", options.threads, kMaxThreads);
  check("prefill_chunk", options.prefill_chunk, kMaxStepRows);
  check("max_queue", options.max_queue, std::numeric_limits<int>::max());
  check("max_batch", options.max_batch, kMaxStepRows);
}

std::shared_ptr<EngineCore> EngineCore::create(ModelDescription model,
                                               std::unique_ptr<Backend> backend,
                                               const EngineOptions& options,
                                               std::unique_ptr<Storage> storage) {
  check_options(options);
  if (!storage) storage = open_storage(*backend);
  return {new EngineCore(std::move(model), std::move(backend), options, std::move(storage)),
          [](EngineCore* core) {
            if (!core->in_forked_child()) delete core;
          }};
}

EngineCore::EngineCore(ModelDescription model, std::unique_ptr<Backend> backend,
                       const EngineOptions& options, std::unique_ptr<Storage> storage)
    : model_(std::move(model)),
      backend_(std::move(backend)),
      backend_info_(backend_->info()),
      process_(::getpid()),
      cache_(backend_info_.pool_pages, backend_info_.host_pages),
      storage_(std::move(storage)),
      tiers_(cache_, *storage_),
      forecast_(cache_, tiers_.capacity()),
      scheduler_(cache_, tiers_, forecast_,
                 {options.max_batch, options.prefill_chunk.value_or(backend_info_.prefill_chunk)}),
      forest_(cache_, scheduler_, model_.spec.context_length, options.max_queue),
      thread_([this] { serve(); }) {
  storage_->mover.on_finish = [this] {
    const std::scoped_lock held(mutex_);
    wake();
  };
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
  wake();
  return held;
}

std::unique_lock<std::mutex> EngineCore::lock_to_end_work() {
  auto held = lock();
  if (!scheduler_.idle()) wake();
  return held;
}

void EngineCore::wake() {
  woken_ = true;
  work_.notify_one();
}

void EngineCore::close() {
  if (in_forked_child()) return;
  std::call_once(joined_, [this] {
    {
      const std::scoped_lock held(mutex_);
      closed_ = true;
      forest_.close_all();
      wake();
    }
    backend_->abandon();
    thread_.join();
    storage_->close();
    backend_.reset();
  });
}

Stats EngineCore::stats() const {
  Stats stats;
  stats.page_tokens = kPageTokens;
  stats.page_bytes = static_cast<std::int64_t>(backend_info_.page_bytes);
  tiers_.report(stats);
  scheduler_.report(stats);
  forest_.report(stats);
  return stats;
}

void EngineCore::serve() {
  std::unique_lock held(mutex_);
  while (!closed_) {
    work_.wait(held, [this] { return woken_; });
    woken_ = false;
    try {
      run_step(held);
    } catch (const std::exception& error) {
      if (!held) held.lock();
      recover(error.what());
      woken_ = true;
    }
    sampled_.clear();
    completing_.clear();
  }
  finish_writing(held);
}

// So that the next engine finds the pages of this one's last steps.
void EngineCore::finish_writing(std::unique_lock<std::mutex>& lock) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestFlush;
  try {
    do {
      woken_ = false;
      scheduler_.schedule();
    } while (tiers_.busy() && work_.wait_until(lock, deadline, [this] { return woken_; }));
    if (storage_->disk && !tiers_.busy()) storage_->disk->write_index(storage_->index.entries());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it costs only cached pages.
  }
  cache_.clear_cached();
}

void EngineCore::run_step(std::unique_lock<std::mutex>& lock) {
  scheduler_.schedule();
  Step& step = scheduler_.step();
  add_samples(step);
  for (Sequence* sequence : scheduler_.caught_up()) {
    const auto& job = job_of(sequence);
    if (job->kind != JobKind::kSample) completing_.push_back(job);
  }
  if (!step.rows.empty() || !step.copies.empty()) {
    woken_ = true;  // What it fills is to be written behind.
    lock.unlock();
    backend_->launch(step);
    StepResult& result = backend_->wait();
    lock.lock();
    commit(result);
  }
  for (const auto& job : completing_) {
    if (!job->ended) forest_.complete(*job);
  }
  // Otherwise nothing can happen until there is new work or a transfer ends.
  if (!completing_.empty() || (!scheduler_.idle() && !tiers_.busy())) woken_ = true;
}

void EngineCore::add_samples(Step& step) {
  for (const auto [sequence, row] : scheduler_.outputs()) {
    Job& job = *sampled_.emplace_back(job_of(sequence));
    step.samples.push_back(job.kind == JobKind::kSample
                               ? describe_draw(job)
                               : describe_query(job, step.rows[row].position));
    step.samples.back().row = row;
  }
}

void EngineCore::commit(StepResult& result) {
  for (std::size_t i = 0; i < sampled_.size(); ++i) {
    Job& job = *sampled_[i];
    SampleResult& sample = result.samples[i];
    if (job.ended) continue;
    if (sample.token == kNoToken) {
      forest_.fail_job(job, Error(ErrorCode::kInternal,
                                  "no token can be chosen: either the options rule out every one, "
                                  "or the logits are not finite. The weights may be damaged, or on "
                                  "a GPU, a value may have left the range of float16"));
    } else if (job.kind == JobKind::kSample) {
      forest_.accept(job, sample);
    } else if (job.kind == JobKind::kScore) {
      job.values.push_back(sample.logprob);
    } else {
      job.values = std::move(sample.all_logprobs);
    }
  }
}

// The step's positions were counted as computed when it was built.
void EngineCore::recover(const char* cause) {
  const Error error(ErrorCode::kInternal, concat("a step of the model failed: ", cause));
  for (Sequence* sequence : scheduler_.running()) {
    forest_.fail_job(*std::shared_ptr(job_of(sequence)), error);
  }
  cache_.drop_all_kv();
}

TreeOwner::TreeOwner(std::shared_ptr<EngineCore> core)
    : core_(std::move(core)), state_(std::make_unique<TreeState>()) {}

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
