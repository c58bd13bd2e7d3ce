#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backend/backend.h"
#include "base/warn.h"
#include "draft/speculator.h"
#include "engine/forest.h"
#include "engine/step_outputs.h"
#include "model/spec.h"

namespace reasoning_core {

class Engine;

// Everything that the engine knows about a model, apart from the weights that the backend has.
struct ModelDescription {
  ModelSpec spec;
  Vocabulary vocabulary;
  SamplingOptions sampling_defaults;
  FinalNorm final_norm{};
};

// The core owns the engine's parts, the thread that runs the steps, and the one mutex over
// everything that the thread shares with callers.
//
// The thread has the mutex to build a step and to deliver its results, and not while the model
// runs. So forking, pruning, cancelling and reading take effect at once, and never wait for a step.
class EngineCore {
 public:
  // The default storage has the backend's host pool, and no disk.
  static std::shared_ptr<EngineCore> create(ModelDescription model,
                                            std::unique_ptr<Backend> backend,
                                            const EngineOptions& options,
                                            std::unique_ptr<Storage> storage = nullptr,
                                            draft::Drafters drafters = {});
  EngineCore(const EngineCore&) = delete;
  EngineCore& operator=(const EngineCore&) = delete;

  // A child of fork() has none of the threads, and the mutex may be locked for ever.
  bool in_forked_child() const;
  // All three ways to take the mutex throw in a forked child.
  std::unique_lock<std::mutex> lock();
  // This is for adding work, so it throws after close(). The thread looks for the new work once the
  // lock is let go.
  std::unique_lock<std::mutex> lock_for_work();
  // This is for ending work, which is allowed after close() and may let other work start.
  std::unique_lock<std::mutex> lock_to_end_work();
  void close();

  const ModelDescription& model() const { return model_; }
  const BackendInfo& backend_info() const { return backend_info_; }
  int disk_pages() const { return storage_->index.capacity(); }
  // The caller of the methods below must have the mutex.
  Forest& forest() { return forest_; }
  RadixTree& cache() { return cache_; }
  Tiers& tiers() { return tiers_; }
  draft::Speculator& speculator() { return speculator_; }
  // Throws if an invariant of the model's cache or of the draft model's is broken.
  void check_integrity();
  Stats stats() const;
  const Latencies& latencies() const { return outputs_.latencies(); }
  bool is_at_rest() const { return !woken_ && scheduler_.idle() && !tiers_.busy(); }

 private:
  EngineCore(ModelDescription model, std::unique_ptr<Backend> backend, const EngineOptions& options,
             std::unique_ptr<Storage> storage, draft::Drafters drafters);
  ~EngineCore();

  void serve();
  void await_work(std::unique_lock<std::mutex>& lock);
  void wake();
  void finish_writing(std::unique_lock<std::mutex>& lock);
  void make_drafts(std::unique_lock<std::mutex>& lock);
  void run_step(std::unique_lock<std::mutex>& lock);
  void recover(const char* cause);

  const ModelDescription model_;
  std::unique_ptr<Backend> backend_;
  const BackendInfo backend_info_;
  const pid_t process_;
  const Warn warn_;

  std::mutex mutex_;
  std::condition_variable work_;
  bool closed_ = false;
  double last_step_seconds_ = 0;
  // This is true if there may be something new for the thread to do.
  bool woken_ = false;
  RadixTree cache_;
  std::unique_ptr<Storage> storage_;
  Tiers tiers_;
  Forecast forecast_;
  Scheduler scheduler_;
  draft::Speculator speculator_;
  Forest forest_;
  MaskThreads masks_;
  GovernorRunner governors_;
  DraftVerifier drafts_;
  FeatureRecorder features_;
  StepOutputs outputs_;

  std::once_flag joined_;
  std::thread thread_;
};

EngineCore& core_of(Engine& engine);

// All the handles into one tree share its owner, which closes the tree when the last of them goes.
class TreeOwner {
 public:
  explicit TreeOwner(std::shared_ptr<EngineCore> core, int priority = 0);
  TreeOwner(const TreeOwner&) = delete;
  TreeOwner& operator=(const TreeOwner&) = delete;
  ~TreeOwner();

  EngineCore& core() const { return *core_; }
  TreeState& state() const { return *state_; }

 private:
  std::shared_ptr<EngineCore> core_;
  std::unique_ptr<TreeState> state_;
};

}  // namespace reasoning_core
