#include "engine/forest.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

#include "base/clock.h"
#include "base/fail.h"
#include "base/hash.h"
#include "base/numeric.h"
#include "engine/probe.h"

namespace reasoning_core {

Forest::Forest(RadixTree& cache, RadixTree* draft_cache, Scheduler& scheduler, int context_length,
               int max_queue)
    : cache_(&cache),
      draft_cache_(draft_cache),
      scheduler_(&scheduler),
      context_length_(context_length),
      max_queue_(max_queue) {}

void Forest::check_usable(const NodeState& node) {
  if (node.pruned)
    fail(ErrorCode::kState, "this node was pruned: it can be read, but not continued");
  if (node.tree->closed) {
    fail(ErrorCode::kState, "this node's tree is closed: it can be read, but not continued");
  }
}

// The messages have OpenAI's words, which clients look for in order to try a larger model.
void Forest::check_fits(std::size_t tokens, const char* what) const {
  const int most = longest_path();
  if (std::cmp_less_equal(tokens, most)) return;
  const std::string limit = concat("This model's maximum context length is ", most, " tokens");
  if (most == context_length_)
    fail(ErrorCode::kCapacity, what, " has ", tokens, " tokens. ", limit, ", so shorten it.");
  fail(ErrorCode::kCapacity, what, " has ", tokens, " tokens, but the whole KV cache holds ", most,
       ". ", limit, " here, so shorten it, or raise kv_cache or host_cache.");
}

void Forest::check_queue_room(std::size_t runs) const {
  if (std::cmp_less_equal(runs, max_queue_ - scheduler_->queued())) return;
  if (std::cmp_greater(runs, max_queue_)) {
    fail(ErrorCode::kCapacity, "this call starts ", runs, " runs, but max_queue is ", max_queue_,
         ". Raise it, or start fewer at once.");
  }
  fail(ErrorCode::kBusy, scheduler_->queued(), " runs are waiting, and ", runs,
       " more would exceed max_queue, which is ", max_queue_,
       ". Try again when some have finished.");
}

int Forest::longest_path() const {
  return std::min<std::int64_t>(context_length_,
                                std::int64_t{cache_->pool().capacity()} * kPageTokens);
}

NodeState& Forest::open(TreeState& tree, const std::string& cache_namespace) {
  NodeState& origin = tree.nodes.emplace_back();
  tree.cache_namespace = cache_namespace;
  tree.number = ++trees_opened_;
  tree.namespace_quota = quotas_.of(cache_namespace);
  origin.tree = &tree;
  origin.trace = std::make_shared<Trace>();
  origin.tip.cursor = cache_->open(cache_namespace);
  open_trees_.insert(&tree);
  return origin;
}

NodeState& Forest::new_node(NodeState& parent, std::uint64_t id,
                            std::shared_ptr<const Trace> trace) {
  NodeState& node = parent.tree->nodes.emplace_back();
  node.tree = parent.tree;
  node.parent = &parent;
  node.id = id;
  node.prompt_length = parent.is_origin() ? trace->path_length : parent.prompt_length;
  node.trace = std::move(trace);
  parent.children.insert(std::ranges::upper_bound(parent.children, id, {}, &NodeState::id), &node);
  return node;
}

NodeState& Forest::add_node(NodeState& parent, Trace trace) {
  return add_node(parent, std::make_shared<const Trace>(std::move(trace)));
}

NodeState& Forest::add_node(NodeState& parent, std::shared_ptr<const Trace> trace) {
  NodeState& node = new_node(parent, ++parent.tree->last_id, std::move(trace));
  attach(node);
  return node;
}

NodeState& Forest::add_pruned_node(NodeState& parent, Trace trace) {
  NodeState& node =
      new_node(parent, ++parent.tree->last_id, std::make_shared<Trace>(std::move(trace)));
  node.pruned = true;
  return node;
}

Cursor Forest::path_of(NodeState& node) {
  attach(node);
  return node.tip.cursor;
}

void Forest::set_user_pin(NodeState& node, bool user_pinned) {
  if (std::exchange(node.user_pinned, user_pinned) != user_pinned)
    cache_->change_user_pins(path_of(node), user_pinned ? 1 : -1);
}

// `node` must be attached. The tip is held.
Tip Forest::extend(NodeState& node, std::span<const Token> tokens) {
  Tip tip{cache_->fork(node.tip.cursor), node.tip.pending};
  for (const Token token : tokens) {
    if (tip.pending != kNoToken) cache_->advance(tip.cursor, tip.pending);
    tip.pending = token;
  }
  return tip;
}

// A node's parent is attached, since a job has started from it.
void Forest::attach(NodeState& node) {
  if (!node.tip.cursor.page) node.tip = extend(*node.parent, node.trace->tokens);
}

void Forest::detach(NodeState& node, Release how) {
  set_user_pin(node, false);
  if (node.tip.cursor.page) cache_->release(std::exchange(node.tip, {}).cursor, how);
  release(node.draft_cursor, how);
  node.novelty.reset();
}

draft::DraftCursor Forest::fork(const draft::DraftCursor& draft_cursor) {
  if (draft_cursor.in_cache.page) draft_cache_->fork(draft_cursor.in_cache);
  return draft_cursor;
}

void Forest::release(draft::DraftCursor& draft_cursor, Release how) {
  if (draft_cursor.in_cache.page) draft_cache_->release(draft_cursor.in_cache, how);
  draft_cursor = {};
}

std::shared_ptr<Job> Forest::new_job(JobKind kind, NodeState& parent, Trace trace) {
  auto job = std::make_shared<Job>();
  job->kind = kind;
  job->id = ++parent.tree->last_id;
  job->parent = &parent;
  job->trace = std::make_shared<Trace>(std::move(trace));
  job->place = parent.jobs.insert(parent.jobs.end(), job);
  attach(parent);
  const Tip tip = extend(parent, job->trace->tokens);
  job->cursor = tip.cursor;
  job->pending = tip.pending;
  return job;
}

void Forest::enqueue(Job& job, int priority) {
  job.priority = priority;
  job.times.last_event = seconds_now();
  scheduler_->add(&job);
}

std::shared_ptr<Job> Forest::start_prefill(NodeState& parent, Trace trace) {
  auto job = new_job(JobKind::kPrefill, parent, std::move(trace));
  enqueue(*job, parent.tree->priority);
  return job;
}

std::shared_ptr<Job> Forest::start_publishing(NodeState& parent, Trace trace, double now) {
  auto job = new_job(JobKind::kPublish, parent, std::move(trace));
  job->offered_since = now;
  cache_->advance(job->cursor, std::exchange(job->pending, kNoToken));
  enqueue(*job, parent.tree->priority);
  return job;
}

std::shared_ptr<Job> Forest::start_sampling(NodeState& parent, Start start,
                                            std::shared_ptr<const RunRules> rules,
                                            std::uint64_t index,
                                            std::optional<std::int64_t> share) {
  auto job = new_job(JobKind::kSample, parent, std::move(start.trace));
  if (start.answer) job->answer = std::make_shared<ConstrainedAnswer>(std::move(*start.answer));
  job->rules = std::move(rules);
  const RunOptions& options = job->rules->options();
  job->noise_seed = hash_step(hash_step(0, options.seed), index);
  job->trace->seed = options.seed;
  job->trace->stopped_by = job->rules->stop_options();
  job->trace->text.keep(options.keep_stop, options.keep_special_tokens);
  job->trace->text.watch_for(job->rules->stops(), options.stop_scope);
  const bool scores_prompt = options.prompt_logprobs && job->cursor.length > 0;
  const auto limit = limit_reached(*job);
  if (limit && !scores_prompt) {
    finish_sampling(*job, *limit);
    return job;
  }
  job->next_output = scores_prompt ? 0 : job->cursor.length;
  if (!limit) cache_->advance(job->cursor, std::exchange(job->pending, kNoToken));
  const int longest = longest_path();
  job->most_tokens = std::min(options.max_tokens.value_or(longest), longest - job->cursor.length);
  // Penalties count the path's tokens. The drafters read them too, but only once in each tree.
  if (job->rules->has_penalties() || parent.tree->closes_with_run)
    job->setup_tokens = job->cursor.length;
  job->allowance.open(parent.tree->quota, *parent.tree->namespace_quota, job->most_tokens, share);
  enqueue(*job, options.priority);
  return job;
}

std::shared_ptr<Job> Forest::start_query(NodeState& parent, Query query) {
  auto job = new_job(query.kind, parent, {});
  job->targets = std::move(query.targets);
  job->layer = query.layer;
  if (job->targets.empty()) {
    complete(*job);
    return job;
  }
  job->next_output = job->cursor.length;
  for (const Token target : job->targets) {
    cache_->advance(job->cursor, std::exchange(job->pending, target));
  }
  enqueue(*job, parent.tree->priority);
  return job;
}

std::optional<FinishReason> Forest::limit_reached(const Job& job) const {
  const Trace& trace = *job.trace;
  if (job.rules->options().max_tokens == count_of(trace.tokens) ||
      trace.path_length >= context_length_) {
    return FinishReason::kLength;
  }
  if (pages_for(trace.path_length) > cache_->pool().capacity()) return FinishReason::kCapacity;
  return std::nullopt;
}

void Forest::count_cached_tokens(Job& job) {
  job.trace->usage.cached_tokens = std::max(0, job.cursor.length - job.rows_written);
  tokens_cached_ += job.trace->usage.cached_tokens;
}

void Forest::count_generated(Job& job) {
  ++tokens_generated_;
  ++job.parent->tree->tokens_generated;
  job.allowance.charge();
}

void Forest::accept_scored(Job& job, SampleResult& scored) {
  Trace& trace = *job.trace;
  auto& ranked = trace.prompt_logprobs.emplace_back(std::move(scored.top_logprobs));
  if (std::ranges::count(ranked, scored.token, &TokenLogprob::token) == 0)
    ranked.push_back({scored.token, scored.logprob});
  if (count_of(trace.prompt_logprobs) + 1 < trace.path_length) return;
  if (const auto reason = limit_reached(job)) finish_sampling(job, *reason);
}

void Forest::accept(Job& job, SampleResult& sampled) {
  Trace& trace = *job.trace;
  if (trace.tokens.empty()) count_cached_tokens(job);
  count_generated(job);
  job.rules->record(sampled.entropy, std::move(sampled.top_logprobs), trace);
  if (job.counts) job.counts->add(sampled.token, true);
  auto reason = job.rules->accept(sampled.token, sampled.logprob, trace);
  job.supervisor->observe(trace);
  if (job.probed.page && job.cursor.length > job.probed.length + kPageTokens)
    release_probed(*cache_, job);
  if (!reason) reason = limit_reached(job);
  if (reason) {
    job.pending = sampled.token;
    finish_sampling(job, *reason);
    return;
  }
  cache_->advance(job.cursor, sampled.token, job.running);
  job.wake_watchers();
}

void Forest::start_probe(Job& job, std::span<const Token> tokens) {
  leave_on_probe(*cache_, job, tokens);
}

void Forest::accept_probed(Job& job, Token token, bool last) {
  count_generated(job);
  if (last) {
    return_from_probe(*cache_, job);
  } else {
    cache_->advance(job.cursor, token, job.running);
  }
}

void Forest::end_by(Job& job, FinishReason reason, std::optional<GovernorKind> governor) {
  job.trace->governor = governor;
  finish_sampling(job, reason);
}

void Forest::complete(Job& job) {
  if (job.kind == JobKind::kPrefill) {
    count_cached_tokens(job);
    job.node = &new_node(*job.parent, job.id, job.trace);
    hand_over_path(job);
  }
  // What a query wrote would keep a pruned path's pages from being freed.
  retire(job, job.kind == JobKind::kPublish ? Release::kKeep : Release::kDiscard);
}

void Forest::finish_sampling(Job& job, FinishReason reason) {
  TreeState& tree = *job.parent->tree;
  Trace& trace = *job.trace;
  const bool interrupted = reason == FinishReason::kCancelled || reason == FinishReason::kPruned;
  return_from_probe(*cache_, job);
  trace.text.finish(job.rules->active_stops(trace), !tree.closes_with_run);
  const bool stopped_at_end = reason == FinishReason::kLength && trace.text.stopped();
  trace.finish_reason = stopped_at_end ? FinishReason::kStop : reason;
  job.node = &new_node(*job.parent, job.id, job.trace);
  job.node->pruned = reason == FinishReason::kPruned;
  job.node->left_pages_cached = reason == FinishReason::kCancelled;
  if (!interrupted) hand_over_path(job);
  retire(job, reason == FinishReason::kCancelled ? Release::kKeep : Release::kDiscard);
  if (tree.closes_with_run) close(tree);
}

void Forest::hand_over_path(Job& job) {
  NodeState& node = *job.node;
  if (job.supervisor && job.supervisor->novelty())
    node.novelty = std::make_unique<Novelty>(*job.supervisor->novelty());
  // A run that ends between two tokens has its last one in the cursor, where a node does not.
  if (job.pending == kNoToken) {
    const int length = job.cursor.length - 1;
    node.tip = {cache_->fork(RadixTree::shortened(job.cursor, length)),
                RadixTree::path_tokens(job.cursor, length).front()};
    return;
  }
  node.tip = {cache_->fork(job.cursor), job.pending};
  if (job.branch) node.draft_cursor = fork(job.branch->draft_cursor);
}

void Forest::interrupt(Job& job, FinishReason reason) {
  if (job.kind == JobKind::kSample) {
    finish_sampling(job, reason);
    return;
  }
  const bool pruned = reason == FinishReason::kPruned;
  if (!job.error) {
    job.error.emplace(ErrorCode::kState,
                      pruned ? "the node was pruned before this call finished"
                             : "the tree was closed or the call cancelled before it finished");
  }
  retire(job, pruned ? Release::kDiscard : Release::kKeep);
}

// The caller must own a reference to the job, since its parent's goes here.
void Forest::retire(Job& job, Release how) {
  scheduler_->remove(&job);
  release_probed(*cache_, job);
  cache_->release(job.cursor, how);
  job.allowance.close();
  job.answer.reset();
  // So that the node's children need not copy what only they share.
  if (job.supervisor && job.supervisor->novelty()) job.supervisor.reset();
  if (const auto branch = std::exchange(job.branch, nullptr)) {
    release(branch->draft_cursor, how);
    branch->ended = true;
  }
  job.ended = true;
  job.wake_watchers();
  job.parent->jobs.erase(job.place);
}

void Forest::cancel(Job& job) {
  if (!job.ended) interrupt(job, FinishReason::kCancelled);
}

void Forest::fail_job(Job& job, const Error& error) {
  job.error = error;
  cancel(job);
}

void Forest::prune(NodeState& top) {
  if (top.pruned || top.tree->closed) return;
  std::vector<NodeState*> subtree{&top};
  for (std::size_t i = 0; i < subtree.size(); ++i) {
    std::ranges::copy_if(subtree[i]->children, std::back_inserter(subtree),
                         [](const NodeState* child) { return !child->pruned; });
  }
  // Children first, while their parents are still attached.
  for (NodeState* node : std::views::reverse(subtree)) {
    node->pruned = true;
    while (!node->jobs.empty())
      interrupt(*std::shared_ptr(node->jobs.front()), FinishReason::kPruned);
    if (node->left_pages_cached) {
      Tip tip = extend(*node->parent, node->trace->tokens);
      cache_->advance(tip.cursor, tip.pending);
      cache_->release(tip.cursor, Release::kUndoKeep);
    }
    detach(*node, Release::kDiscard);
  }
}

void Forest::close(TreeState& tree) {
  if (std::exchange(tree.closed, true)) return;
  open_trees_.erase(&tree);
  // By index, since cancelled runs add nodes.
  for (std::size_t i = 0; i < tree.nodes.size(); ++i) {  // NOLINT(modernize-loop-convert)
    NodeState& node = tree.nodes[i];
    while (!node.jobs.empty()) cancel(*std::shared_ptr(node.jobs.front()));
    detach(node, Release::kKeep);
  }
  tree.namespace_quota.reset();
  quotas_.forget_if_unused(tree.cache_namespace);
}

void Forest::close_all() {
  while (!open_trees_.empty()) close(**open_trees_.begin());
}

// Those that wait would otherwise compute their prompts for nothing.
void Forest::end_runs_without_quota() {
  std::vector<std::shared_ptr<Job>> spent;
  for (const TreeState* tree : open_trees_) {
    if (!tree->quota.is_spent() && !tree->namespace_quota->is_spent()) continue;
    for (const NodeState& node : tree->nodes) {
      std::ranges::copy_if(node.jobs, std::back_inserter(spent),
                           [](const auto& job) { return job->kind == JobKind::kSample; });
    }
  }
  for (const auto& job : spent) {
    // A request's end closes its tree, and so ends any other run there.
    if (!job->ended) end_by(*job, FinishReason::kLength, GovernorKind::kQuota);
  }
}

void Forest::report(Stats& stats) const {
  stats.tokens_cached = tokens_cached_;
  stats.tokens_generated = tokens_generated_;
}

}  // namespace reasoning_core
