#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "backend/backend.h"
#include "base/warn.h"
#include "draft/speculator.h"
#include "engine/forest.h"
#include "engine/step_outputs.h"
#include "model/audited_tensors.h"
#include "model/spec.h"

namespace reasoning_core {

class Engine;

// What an update needs to know of the weights that it replaces.
struct WeightOrigin {
  // An adapter is merged into this checkpoint. It is empty after an update from tensors.
  std::filesystem::path folder{};
  UntrainedTensors untrained{};
};

// Everything that the engine knows about a model, apart from the weights that the backend has.
struct ModelDescription {
  ModelSpec spec;
  Vocabulary vocabulary;
  SamplingOptions sampling_defaults;
  // These two change with the weights.
  FinalNorm final_norm{};
  WeightOrigin origin{};
  bool drafts_with_own_head = false;
};

// Weights that have been found and checked, and are ready to replace the engine's.
struct NewWeights {
  const Weights* weights;
  // This is null unless they come with an MTP head that the engine drafts with.
  const Weights* mtp_head = nullptr;
  // Only an engine with a disk cache or a remote store needs the fingerprint.
  Digest fingerprint{};
  WeightOrigin origin{};
  std::optional<int> version{};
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

  // These are Engine's methods of the same names, and are in core_control.cpp. Each takes the
  // mutex.
  void pause();
  void resume();
  void sleep(bool keep_weights);
  void wake();
  // Swaps the weights between two steps, and returns their version.
  int replace_weights(NewWeights update);

  // Reading what changes with the weights takes the mutex.
  const ModelDescription& model() const { return model_; }
  // This does not take the mutex, and so also works in a forked child.
  BackendInfo backend_info() const;
  bool needs_fingerprint() const { return needs_fingerprint_; }
  // Returns the option `threads`.
  std::optional<int> threads() const { return threads_; }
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
  // The tests wait for this before they end a transfer by hand.
  bool is_at_rest() const { return !woken_ && scheduler_.idle() && !tiers_.busy(); }

 private:
  EngineCore(ModelDescription model, std::unique_ptr<Backend> backend, const EngineOptions& options,
             std::unique_ptr<Storage> storage, draft::Drafters drafters);
  ~EngineCore();

  void serve();
  void await_work(std::unique_lock<std::mutex>& lock);
  void rouse();
  bool is_halted() const { return paused_ || asleep_ || is_swapping_; }
  void tend_while_halted();
  // Takes the two mutexes of a call that changes the backend. It throws after close().
  std::pair<std::unique_lock<std::mutex>, std::unique_lock<std::mutex>> lock_for_control();
  // Waits for the step in flight. The engine must be halted, so that no other follows.
  void await_step(std::unique_lock<std::mutex>& lock);
  void await_transfers(std::unique_lock<std::mutex>& lock);
  void load_new_weights(const NewWeights& update, std::unique_lock<std::mutex>& lock);
  void load_new_head(const Weights& head, std::unique_lock<std::mutex>& lock);
  void finish_writing(std::unique_lock<std::mutex>& lock);
  void make_drafts(std::unique_lock<std::mutex>& lock);
  void run_step(std::unique_lock<std::mutex>& lock);
  void recover(const char* cause);

  ModelDescription model_;
  std::unique_ptr<Backend> backend_;
  // Writing this takes both mutex_ and info_mutex_, so reading it takes either.
  BackendInfo backend_info_;
  mutable std::mutex info_mutex_;
  const Precision precision_, draft_precision_;
  const std::optional<int> threads_;
  const bool needs_fingerprint_;
  const pid_t process_;
  const Warn warn_;

  // One caller at a time changes the backend or closes it. This mutex is taken before the other.
  std::mutex control_mutex_;
  std::mutex mutex_;
  std::condition_variable work_;
  // This is notified when a step or a transfer ends, for callers that have halted the engine.
  std::condition_variable quiet_;
  bool closed_ = false;
  bool paused_ = false;
  bool asleep_ = false;
  bool is_swapping_ = false;
  bool is_stepping_ = false;
  bool warned_of_sleep_ = false;
  // While the backend has no weights, this says why.
  std::optional<Error> no_weights_;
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
