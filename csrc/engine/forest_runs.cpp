// The half of Forest that deals with runs: how they start, take tokens and end.
#include <algorithm>
#include <iterator>
#include <utility>

#include "base/clock.h"
#include "base/hash.h"
#include "base/numeric.h"
#include "decode/routed_experts.h"
#include "engine/forest.h"
#include "engine/probe.h"

namespace reasoning_core {

// Gives the run its trace, and a cursor at the end of the trace's tokens. The parent owns the run.
void Forest::adopt(NodeState& parent, const std::shared_ptr<RunState>& run, Trace&& trace) {
  run->id = ++parent.tree->last_id;
  run->parent = &parent;
  run->trace = std::make_shared<Trace>(std::move(trace));
  run->place = parent.runs.insert(parent.runs.end(), run);
  attach(parent);
  const Tip tip = extend(parent, run->trace->tokens);
  run->cursor = tip.cursor;
  run->pending = tip.pending;
  run->prompt_length = parent.is_origin() ? run->trace->path_length : parent.prompt_length;
}

void Forest::enqueue(RunState& run, int priority) {
  run.priority = priority;
  scheduler_->add(&run);
}

std::shared_ptr<RunState> Forest::start_prefill(NodeState& parent, Trace trace) {
  auto run = std::make_shared<PrefillRun>();
  adopt(parent, run, std::move(trace));
  enqueue(*run, parent.tree->priority);
  return run;
}

std::shared_ptr<RunState> Forest::start_publishing(NodeState& parent, Trace trace,
                                                   RemoteTier& remote) {
  auto run = std::make_shared<PublishRun>(remote);
  adopt(parent, run, std::move(trace));
  cache_->advance(run->cursor, std::exchange(run->pending, kNoToken));
  enqueue(*run, parent.tree->priority);
  return run;
}

std::shared_ptr<RunState> Forest::start_sampling(NodeState& parent, RunStart&& start,
                                                 std::shared_ptr<const RunRules> rules,
                                                 std::uint64_t index,
                                                 std::optional<std::int64_t> share) {
  auto run = std::make_shared<SamplingRun>();
  adopt(parent, run, std::move(start.trace));
  if (start.answer) run->answer = std::make_shared<ConstrainedAnswer>(std::move(*start.answer));
  run->rules = std::move(rules);
  const RunOptions& options = run->rules->options();
  run->noise_seed = hash_step(hash_step(0, options.seed), index);
  run->trace->seed = options.seed;
  run->trace->stop_options = run->rules->stop_options();
  run->trace->text.keep(options.keep_stop, options.keep_special_tokens);
  run->trace->text.watch_for(run->rules->stops(), options.stop_scope);
  const bool scores_prompt = run->scores_prompt();
  const auto limit = limit_reached(*run);
  if (limit && !scores_prompt) {
    finish_sampling(*run, *limit);
    return run;
  }
  run->next_output = scores_prompt ? 0 : run->cursor.length;
  if (!limit) cache_->advance(run->cursor, std::exchange(run->pending, kNoToken));
  const int longest = longest_path();
  run->most_tokens = std::min(options.max_tokens.value_or(longest), longest - run->cursor.length);
  // Penalties count the path's tokens. The drafters read them too, but only once in each tree.
  if (run->rules->has_penalties() || parent.tree->closes_with_run)
    run->setup_tokens = run->cursor.length;
  run->account.open(parent.tree->quota, *parent.tree->namespace_quota, run->most_tokens, share);
  run->times.last_event = seconds_now();
  enqueue(*run, options.priority);
  return run;
}

void Forest::start_query(NodeState& parent, const std::shared_ptr<QueryRun>& run) {
  adopt(parent, run, {});
  run->next_output = run->first_output();
  if (run->next_output >= run->cursor.length + count_of(run->targets())) {
    complete(*run);
    return;
  }
  for (const Token target : run->targets()) {
    cache_->advance(run->cursor, std::exchange(run->pending, target));
  }
  enqueue(*run, parent.tree->priority);
}

std::optional<FinishReason> Forest::limit_reached(const SamplingRun& run) const {
  const Trace& trace = *run.trace;
  if (run.rules->options().max_tokens == count_of(trace.tokens) ||
      trace.path_length >= context_length_) {
    return FinishReason::kLength;
  }
  if (pages_for(trace.path_length) > cache_->most_pages()) return FinishReason::kCapacity;
  return std::nullopt;
}

void Forest::count_cached_tokens(RunState& run) {
  run.trace->usage.cached_tokens = std::max(0, run.cursor.length - run.rows_written);
  tokens_cached_ += run.trace->usage.cached_tokens;
}

void Forest::count_generated(SamplingRun& run) {
  ++tokens_generated_;
  ++run.parent->tree->tokens_generated;
  run.account.charge();
}

void Forest::accept_scored(SamplingRun& run, SampleResult& scored) {
  Trace& trace = *run.trace;
  append(trace.prompt_routed_experts, scored.routed_experts);
  if (run.rules->options().prompt_logprobs) {
    auto& ranked = trace.prompt_logprobs.emplace_back(std::move(scored.top_logprobs));
    if (std::ranges::count(ranked, scored.token, &TokenLogprob::token) == 0)
      ranked.push_back({scored.token, scored.logprob});
  }
  if (++run.prompt_scores + 1 < trace.path_length) return;
  if (const auto reason = limit_reached(run)) finish_sampling(run, *reason);
}

void Forest::accept(SamplingRun& run, SampleResult& sampled) {
  Trace& trace = *run.trace;
  if (trace.tokens.empty()) count_cached_tokens(run);
  count_generated(run);
  run.rules->record(sampled, trace);
  trace.weight_versions.push_back(weight_version_);
  if (run.counts) run.counts->add(sampled.token, true);
  auto reason = run.rules->accept(sampled.token, sampled.logprob, trace);
  run.supervisor->observe(trace);
  if (run.probed.page && run.cursor.length > run.probed.length + kPageTokens)
    release_probed(*cache_, run);
  if (!reason) reason = limit_reached(run);
  if (reason) {
    run.pending = sampled.token;
    finish_sampling(run, *reason);
    return;
  }
  cache_->advance(run.cursor, sampled.token, run.running);
  run.wake_watchers();
}

void Forest::start_probe(SamplingRun& run, std::span<const Token> tokens) {
  leave_on_probe(*cache_, run, tokens);
}

void Forest::accept_probed(SamplingRun& run, Token token, bool last) {
  count_generated(run);
  if (last) {
    return_from_probe(*cache_, run);
  } else {
    cache_->advance(run.cursor, token, run.running);
  }
}

void Forest::end_by(SamplingRun& run, FinishReason reason, std::optional<GovernorKind> governor) {
  run.trace->governor = governor;
  finish_sampling(run, reason);
}

void Forest::complete(RunState& run) {
  if (run.gives_node()) {
    count_cached_tokens(run);
    run.node = &new_node(*run.parent, run.id, run.trace);
    hand_over_path(run);
  }
  // If what a query wrote stayed cached, it would keep a pruned path's pages from being freed.
  TreeState& tree = *run.parent->tree;
  retire(run, run.leaves_pages_cached() ? Release::kKeep : Release::kDiscard);
  if (tree.closes_with_run) close(tree);
}

void Forest::finish_sampling(SamplingRun& run, FinishReason reason) {
  TreeState& tree = *run.parent->tree;
  Trace& trace = *run.trace;
  const bool interrupted = reason == FinishReason::kCancelled || reason == FinishReason::kPruned;
  return_from_probe(*cache_, run);
  trace.text.finish(run.rules->active_stops(trace), !tree.closes_with_run);
  const bool stopped_at_end = reason == FinishReason::kLength && trace.text.stopped();
  trace.finish_reason = stopped_at_end ? FinishReason::kStop : reason;
  run.node = &new_node(*run.parent, run.id, run.trace);
  run.node->pruned = reason == FinishReason::kPruned;
  run.node->left_pages_cached = reason == FinishReason::kCancelled;
  if (!interrupted) hand_over_sampling(run);
  const Release how = reason == FinishReason::kCancelled ? Release::kKeep : Release::kDiscard;
  release_sampling(run, how);
  retire(run, how);
  if (tree.closes_with_run) close(tree);
}

// The node's children can then go on from where the loop detector and the drafters have come.
void Forest::hand_over_sampling(SamplingRun& run) {
  NodeState& node = *run.node;
  if (run.supervisor && run.supervisor->loop_detector())
    node.loop_detector = std::make_unique<LoopDetector>(*run.supervisor->loop_detector());
  hand_over_path(run);
  if (run.drafting && run.pending != kNoToken) node.draft_cursor = fork(run.drafting->draft_cursor);
}

// Attaches the run's node at the end of the run's path.
void Forest::hand_over_path(RunState& run) {
  NodeState& node = *run.node;
  // A run that ends between two tokens has its last one in the cursor, where a node does not.
  if (run.pending == kNoToken) {
    const int length = run.cursor.length - 1;
    node.tip = {cache_->fork(RadixTree::shortened(run.cursor, length)),
                RadixTree::path_tokens(run.cursor, length).front()};
    return;
  }
  node.tip = {cache_->fork(run.cursor), run.pending};
}

void Forest::interrupt(RunState& run, FinishReason reason) {
  if (SamplingRun* sampling = run.as_sampling()) {
    finish_sampling(*sampling, reason);
    return;
  }
  const bool pruned = reason == FinishReason::kPruned;
  if (!run.error) {
    run.error.emplace(ErrorCode::kState,
                      pruned ? "the node was pruned before this call finished"
                             : "the tree was closed or the call cancelled before it finished");
  }
  retire(run, pruned ? Release::kDiscard : Release::kKeep);
}

// Lets go of what only a sampling run holds.
void Forest::release_sampling(SamplingRun& run, Release how) {
  release_probed(*cache_, run);
  run.account.close();
  run.answer.reset();
  // The node has a copy of the loop detector. Without this one, its children need not copy what
  // they alone share.
  if (run.supervisor && run.supervisor->loop_detector()) run.supervisor.reset();
  if (const auto drafting = std::exchange(run.drafting, nullptr)) {
    release(drafting->draft_cursor, how);
    drafting->ended = true;
  }
}

// The caller must own a reference to the run, since the parent's reference is dropped here.
void Forest::retire(RunState& run, Release how) {
  scheduler_->remove(&run);
  cache_->release(run.cursor, how);
  run.ended = true;
  run.wake_watchers();
  run.parent->runs.erase(run.place);
}

void Forest::cancel(RunState& run) {
  if (!run.ended) interrupt(run, FinishReason::kCancelled);
}

void Forest::fail_run(RunState& run, const Error& error) {
  run.error = error;
  cancel(run);
}

std::vector<std::shared_ptr<RunState>> Forest::all_runs() const {
  std::vector<std::shared_ptr<RunState>> runs;
  for (const TreeState* tree : open_trees_) {
    for (const NodeState& node : tree->nodes)
      std::ranges::copy(node.runs, std::back_inserter(runs));
  }
  return runs;
}

void Forest::fail_all_runs(const Error& error) {
  for (const auto& run : all_runs()) {
    if (!run->ended) fail_run(*run, error);
  }
}

void Forest::use_new_weights(int version) {
  weight_version_ = version;
  for (const auto& run : all_runs()) run->restart_scoring();
}

// This ends the waiting runs too, which would otherwise compute their prompts for nothing.
void Forest::end_runs_without_quota() {
  for (const auto& run : all_runs()) {
    // A request's end closes its tree, and so ends any other run there.
    if (run->ended || !run->as_sampling()) continue;
    const TreeState& tree = *run->parent->tree;
    if (tree.quota.is_spent() || tree.namespace_quota->is_spent())
      end_by(*run->as_sampling(), FinishReason::kLength, GovernorKind::kQuota);
  }
}

}  // namespace reasoning_core
