// What every kind of run has, as the engine keeps it. The public Run is a handle to this.
//
// sampling_run.h, prefill_runs.h and query_runs.h have the kinds. The engine's mutex guards a run
// until it has ended. After that it no longer changes, and may be read without the mutex.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "cache/radix_tree.h"
#include "engine/tree_state.h"
#include "reasoning_core/error.h"
#include "reasoning_core/notifier.h"
#include "schedule/scheduled_run.h"

namespace reasoning_core {

struct SamplingRun;

struct RunState : ScheduledRun {
  // A watcher wants `key` to be posted once the run has ended or has more than `tokens` tokens.
  struct Watcher {
    std::shared_ptr<Notifier> notifier;
    std::uint64_t key;
    std::size_t tokens;
  };

  virtual ~RunState() = default;

  // Returns null unless this is a SamplingRun.
  virtual SamplingRun* as_sampling() { return nullptr; }
  // This is asked when a step will leave the run's whole path computed. If it returns true, the
  // run ends after that step.
  virtual bool ends_once_computed() = 0;
  // Says whether a run that ends in that way adds its tokens to the tree as a node.
  virtual bool gives_node() const { return false; }
  // Says whether the pages of a run that ends in that way stay cached for their own sake.
  virtual bool leaves_pages_cached() const { return false; }
  // Forgets the scores of given tokens, so that they all come from the weights that are new now.
  virtual void restart_scoring() {}
  // Returns what Run::values() does.
  virtual std::vector<float> values() const { return {}; }

  bool has_passed(std::size_t tokens) const { return ended || trace->tokens.size() > tokens; }

  void wake_watchers() {
    if (ended || token_waiters > 0) progress.notify_all();
    std::erase_if(watchers, [&](const Watcher& watcher) {
      if (!has_passed(watcher.tokens)) return false;
      watcher.notifier->post(watcher.key);
      return true;
    });
  }

  // If the run gives a node, the node takes this id.
  std::uint64_t id = 0;
  // The run continues this node, and `place` is its entry in the node's list of runs. The engine
  // must not follow either once the run has ended, since the tree may be gone by then.
  NodeState* parent = nullptr;
  std::list<std::shared_ptr<RunState>>::iterator place;
  std::shared_ptr<Trace> trace;
  // This is the path's last token, if that is not in the cursor.
  Token pending = kNoToken;

  bool ended = false;
  NodeState* node = nullptr;
  std::optional<Error> error;

  // Threads wait on `progress`, and `token_waiters` of them want to be woken before the end.
  std::condition_variable progress;
  int token_waiters = 0;
  std::vector<Watcher> watchers;
};

// Every run in the engine's scheduler is a RunState that has not ended.
inline const std::shared_ptr<RunState>& shared_state_of(ScheduledRun* run) {
  return *static_cast<RunState*>(run)->place;
}

}  // namespace reasoning_core
