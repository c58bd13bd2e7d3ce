#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "cache/radix_tree.h"
#include "decode/start.h"
#include "engine/state.h"
#include "schedule/scheduler.h"

namespace reasoning_core {

// A job that gives values.
struct Query {
  JobKind kind;
  std::vector<Token> targets;
  int layer = 0;
};

// The life of trees, nodes and jobs, and the holds they have on the cache. It has no threads, and
// its caller has the engine's mutex. Methods that start work expect their check_ to have passed.
class Forest {
 public:
  // `draft_cache` is null without a draft model.
  Forest(RadixTree& cache, RadixTree* draft_cache, Scheduler& scheduler, int context_length,
         int max_queue);

  static void check_usable(const NodeState& node);
  // `what` is a path of this many tokens, all to be computed. It needs no mutex.
  void check_fits(std::size_t tokens, const char* what) const;

  void check_queue_room(std::size_t runs) const;
  // The most tokens that a path can have.
  int longest_path() const;

  NamespaceQuotas& quotas() { return quotas_; }

  // Returns the tree's origin.
  NodeState& open(TreeState& tree, const std::string& cache_namespace);
  // A node that holds its tokens at once. Their KV is computed when something needs it.
  NodeState& add_node(NodeState& parent, Trace trace);
  NodeState& add_node(NodeState& parent, std::shared_ptr<const Trace> trace);
  NodeState& add_pruned_node(NodeState& parent, Trace trace);
  // Where the node's path ends in the cache, for as long as the node holds it.
  Cursor path_of(NodeState& node);
  void set_user_pin(NodeState& node, bool user_pinned);

  // Another hold on the same place in the draft model's cache.
  draft::DraftCursor fork(const draft::DraftCursor& draft_cursor);

  std::shared_ptr<Job> start_prefill(NodeState& parent, Trace trace);
  std::shared_ptr<Job> start_publishing(NodeState& parent, Trace trace, double now);
  // `share` is the run's part of the tree's quota.
  std::shared_ptr<Job> start_sampling(NodeState& parent, Start start,
                                      std::shared_ptr<const RunRules> rules, std::uint64_t index,
                                      std::optional<std::int64_t> share = {});
  std::shared_ptr<Job> start_query(NodeState& parent, Query query);

  // Gives a sampling job the score of its prompt's next token.
  void accept_scored(Job& job, SampleResult& scored);
  // Gives a sampling job its next token.
  void accept(Job& job, SampleResult& sampled);
  // Takes a running job on a detour through `tokens`, after which it samples.
  void start_probe(Job& job, std::span<const Token> tokens);
  // Counts the probe's token and, unless it is the `last`, goes on from it.
  void accept_probed(Job& job, Token token, bool last);
  // Ends a sampling job for a governor.
  void end_by(Job& job, FinishReason reason, std::optional<GovernorKind> governor);
  void end_runs_without_quota();
  // Ends a prefill or a query that has all it needs.
  void complete(Job& job);
  void cancel(Job& job);
  void fail_job(Job& job, const Error& error);

  void prune(NodeState& top);
  void close(TreeState& tree);
  void close_all();

  void report(Stats& stats) const;

 private:
  std::shared_ptr<Job> new_job(JobKind kind, NodeState& parent, Trace trace);
  void enqueue(Job& job, int priority);
  Tip extend(NodeState& node, std::span<const Token> tokens);
  void attach(NodeState& node);
  void detach(NodeState& node, Release how);
  void release(draft::DraftCursor& draft_cursor, Release how);
  static NodeState& new_node(NodeState& parent, std::uint64_t id,
                             std::shared_ptr<const Trace> trace);
  std::optional<FinishReason> limit_reached(const Job& job) const;
  void count_cached_tokens(Job& job);
  void count_generated(Job& job);

  void finish_sampling(Job& job, FinishReason reason);
  void interrupt(Job& job, FinishReason reason);
  void hand_over_path(Job& job);
  void retire(Job& job, Release how);

  RadixTree* cache_;
  RadixTree* draft_cache_;
  Scheduler* scheduler_;
  int context_length_;
  int max_queue_;
  std::unordered_set<TreeState*> open_trees_;
  NamespaceQuotas quotas_;
  std::uint64_t trees_opened_ = 0;
  std::int64_t tokens_cached_ = 0;
  std::int64_t tokens_generated_ = 0;
};

}  // namespace reasoning_core
