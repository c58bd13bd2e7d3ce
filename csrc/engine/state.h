// Trees, nodes and jobs as the engine keeps them. The engine's mutex guards all of it, except
// that a node's parent, id and trace never change and may be read without it.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "backend/step.h"
#include "decode/constrained_answer.h"
#include "decode/probe_answer.h"
#include "decode/quota.h"
#include "decode/run_rules.h"
#include "decode/supervisor.h"
#include "decode/token_counts.h"
#include "decode/trace.h"
#include "draft/draft_run.h"
#include "reasoning_core/error.h"
#include "reasoning_core/notifier.h"
#include "schedule/scheduled_run.h"

namespace reasoning_core {

struct Job;
struct TreeState;

// A node's place in the cache. Its last token stays outside: that token's row gives the next
// token's logits, so it is computed by the children, and is freed when they are pruned.
struct Tip {
  Cursor cursor;
  Token pending = kNoToken;
};

struct NodeState {
  TreeState* tree = nullptr;
  NodeState* parent = nullptr;  // Null only for the tree's origin.
  std::uint64_t id = 0;         // Rises in the order that nodes were asked for.
  std::shared_ptr<const Trace> trace;
  int prompt_length = 0;

  std::vector<NodeState*> children;
  std::list<std::shared_ptr<Job>> jobs;  // Those that start here and have not ended.
  // Null in `cursor.page` unless it holds pages. A cancelled run's node holds none until used.
  Tip tip;
  draft::DraftCursor draft_cursor;
  std::unique_ptr<Novelty> novelty;  // At its end, if a loop governor has been there.
  bool pruned = false;
  bool user_pinned = false;
  bool left_pages_cached = false;  // Its run was cancelled. Pruning it takes that back.

  bool is_origin() const { return parent == nullptr; }
};

// It owns its nodes side by side, so that a deep tree is not destroyed by recursion.
struct TreeState {
  std::deque<NodeState> nodes;  // The first is the origin, an empty node above the root.
  std::string cache_namespace;
  std::uint64_t number = 0;  // No other tree has had it.
  std::uint64_t last_id = 0;
  std::int64_t tokens_generated = 0;
  Quota quota;
  std::shared_ptr<Quota> namespace_quota;  // Until it closes.
  int priority = 0;                        // Of its prefills and queries.
  bool closed = false;
  bool closes_with_run = false;
};

enum class JobKind {
  kPrefill,  // Computes given tokens. Gives a node.
  kSample,   // Gives a node, also when it is cut short.
  kPublish,  // Computes given tokens, and waits for the remote store. It and the rest give values.
  kScore,
  kNextLogprobs,
  kHidden,
};

// A run's detour to ask for its answer so far. The run's own cursor is the fork, so the detour
// keeps its place in the scheduler.
struct Probe {
  Cursor home;  // Held: where the run goes on afterwards.
  ProbeAnswer answer{};
  int tokens = 0;
  bool is_whole = false;
};

struct Job : ScheduledRun {
  struct Watcher {
    std::shared_ptr<Notifier> notifier;
    std::uint64_t key;
    std::size_t tokens;
  };

  struct Times {
    double last_event = 0;  // When it was queued, was started, or last got a token.
    double first_token = 0;
    std::size_t tokens = 0;  // That it had then.
  };

  bool has_passed(std::size_t tokens) const { return ended || trace->tokens.size() > tokens; }

  bool is_constrained_now() const { return answer && ConstrainedAnswer::is_due(*trace); }
  void wake_watchers() {
    if (ended || token_waiters > 0) progress.notify_all();
    std::erase_if(watchers, [&](const Watcher& watcher) {
      if (!has_passed(watcher.tokens)) return false;
      watcher.notifier->post(watcher.key);
      return true;
    });
  }

  JobKind kind = JobKind::kSample;
  std::uint64_t id = 0;
  NodeState* parent = nullptr;  // Not to be followed by the engine once the job has ended.
  std::list<std::shared_ptr<Job>>::iterator place;  // In parent->jobs.
  std::shared_ptr<Trace> trace;
  Token pending = kNoToken;  // The last token, if it is not in the cursor.

  std::shared_ptr<const RunRules> rules;
  std::uint64_t noise_seed = 0;
  std::unique_ptr<TokenCounts> counts;      // Made at the first step, if there are penalties.
  std::shared_ptr<draft::DraftRun> branch;  // From its first token on, if there is a drafter.
  std::vector<Token> targets;               // To score.
  double offered_since = 0;  // From when a page that the remote store had counts as published.
  int layer = 0;             // Whose hidden state is wanted.

  std::unique_ptr<Supervisor> supervisor;  // Made at its first sample.
  Allowance allowance;
  bool landing_requested = false;
  std::shared_ptr<ConstrainedAnswer> answer;
  std::vector<std::uint32_t> answer_mask;  // For the step in flight, if it is not the rules'.
  std::unique_ptr<Probe> probe;
  // The last probe's home. Its tokens stand in that page, so the run goes on in a copy, which it
  // cannot make unless the page is held.
  Cursor probed;

  Times times;
  bool ended = false;
  NodeState* node = nullptr;
  std::vector<float> values;
  std::optional<Error> error;

  std::condition_variable progress;
  int token_waiters = 0;  // Threads that want to be woken before the end.
  std::vector<Watcher> watchers;
};

// From the root down.
inline std::vector<const Trace*> traces_to(const NodeState& last) {
  std::vector<const Trace*> path;
  for (const NodeState* node = &last; !node->is_origin(); node = node->parent)
    path.push_back(node->trace.get());
  std::ranges::reverse(path);
  return path;
}

// Every run in the scheduler is a job that has not ended.
inline const std::shared_ptr<Job>& job_of(ScheduledRun* run) {
  return *static_cast<Job*>(run)->place;
}

}  // namespace reasoning_core
