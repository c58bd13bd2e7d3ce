#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "cache/radix_tree.h"
#include "decode/run_start.h"
#include "engine/prefill_runs.h"
#include "engine/query_runs.h"
#include "engine/sampling_run.h"
#include "schedule/scheduler.h"

namespace reasoning_core {

// The forest is all of an engine's trees. It makes and ends their nodes and runs, and keeps the
// holds that these have on the cache. It has no thread, and its caller has the engine's mutex.
//
// The check_ methods throw what a user's call should. The methods that start work expect the checks
// to have passed, so that a call either starts all of its runs or none.
class Forest {
 public:
  // `draft_cache` is null if there is no draft model.
  Forest(RadixTree& cache, RadixTree* draft_cache, Scheduler& scheduler, int context_length,
         int max_queue);

  static void check_usable(const NodeState& node);
  // Checks that a path of so many tokens can be computed. The message calls the path `what`. This
  // check needs no mutex.
  void check_fits(std::size_t tokens, const char* what) const;
  void check_queue_room(std::size_t runs) const;
  // Returns the most tokens that a path can have, in the context and in the pool.
  int longest_path() const;

  NamespaceQuotas& quotas() { return quotas_; }

  // Opens a tree, and returns its origin.
  NodeState& open(TreeState& tree, const std::string& cache_namespace);
  // These add a node that holds its tokens at once. Their KV is computed when a run needs it.
  NodeState& add_node(NodeState& parent, Trace trace);
  NodeState& add_node(NodeState& parent, std::shared_ptr<const Trace> trace);
  NodeState& add_pruned_node(NodeState& parent, Trace trace);
  // Returns where the node's path ends in the cache. The cursor is the node's, and is not held
  // anew.
  Cursor path_of(NodeState& node);
  void set_user_pin(NodeState& node, bool user_pinned);
  // Returns a further hold on the same place in the draft model's cache.
  draft::DraftCursor fork(const draft::DraftCursor& draft_cursor);

  std::shared_ptr<RunState> start_prefill(NodeState& parent, Trace trace);
  std::shared_ptr<RunState> start_publishing(NodeState& parent, Trace trace, RemoteTier& remote);
  // `share` is the run's part of the tree's quota, if the tree has one.
  std::shared_ptr<RunState> start_sampling(NodeState& parent, RunStart&& start,
                                           std::shared_ptr<const RunRules> rules,
                                           std::uint64_t index,
                                           std::optional<std::int64_t> share = {});
  void start_query(NodeState& parent, const std::shared_ptr<QueryRun>& run);

  // Gives a run the score of its prompt's next token.
  void accept_scored(SamplingRun& run, SampleResult& scored);
  // Gives a run its next token, and ends the run if that token meets a stop or a limit.
  void accept(SamplingRun& run, SampleResult& sampled);
  // Takes a running run on a detour through `tokens`, after which it samples the probe's answer.
  void start_probe(SamplingRun& run, std::span<const Token> tokens);
  // Counts a token of the probe's answer. The run goes on from it or, after the `last`, goes home.
  void accept_probed(SamplingRun& run, Token token, bool last);
  // Ends a run because a governor said so.
  void end_by(SamplingRun& run, FinishReason reason, std::optional<GovernorKind> governor);
  void end_runs_without_quota();
  // Ends a prefill or a query that has all that it needs.
  void complete(RunState& run);
  void cancel(RunState& run);
  void fail_run(RunState& run, const Error& error);
  void fail_all_runs(const Error& error);

  int weight_version() const { return weight_version_; }
  // Later tokens record this version. The caller drops the old weights' KV.
  void use_new_weights(int version);

  // Ends the runs in a subtree, and frees the pages that nothing else uses.
  void prune(NodeState& top);
  // Cancels a tree's runs, and leaves its pages cached.
  void close(TreeState& tree);
  void close_all();

  void report(Stats& stats) const;

 private:
  static NodeState& new_node(NodeState& parent, std::uint64_t id,
                             std::shared_ptr<const Trace> trace);
  Tip extend(NodeState& node, std::span<const Token> tokens);
  void attach(NodeState& node);
  void detach(NodeState& node, Release how);
  void release(draft::DraftCursor& draft_cursor, Release how);

  std::vector<std::shared_ptr<RunState>> all_runs() const;
  void adopt(NodeState& parent, const std::shared_ptr<RunState>& run, Trace&& trace);
  void enqueue(RunState& run, int priority);
  std::optional<FinishReason> limit_reached(const SamplingRun& run) const;
  void count_cached_tokens(RunState& run);
  void count_generated(SamplingRun& run);
  void finish_sampling(SamplingRun& run, FinishReason reason);
  void interrupt(RunState& run, FinishReason reason);
  void hand_over_sampling(SamplingRun& run);
  void hand_over_path(RunState& run);
  void release_sampling(SamplingRun& run, Release how);
  void retire(RunState& run, Release how);

  RadixTree* cache_;
  RadixTree* draft_cache_;
  Scheduler* scheduler_;
  int context_length_;
  int max_queue_;
  std::unordered_set<TreeState*> open_trees_;
  NamespaceQuotas quotas_;
  std::uint64_t trees_opened_ = 0;
  int weight_version_ = 0;
  std::int64_t tokens_cached_ = 0;
  std::int64_t tokens_generated_ = 0;
};

}  // namespace reasoning_core
