// The half of Forest that deals with trees and nodes. forest_runs.cpp has the half for runs.
#include "engine/forest.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

#include "base/fail.h"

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
  // The end of any other run in a request's tree would close it, and so cancel the request.
  if (node.tree->closes_with_run)
    fail(ErrorCode::kState, "this node belongs to a request: it can be read, but not continued");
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
  return std::min<std::int64_t>(context_length_, std::int64_t{cache_->most_pages()} * kPageTokens);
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

// Returns a held tip for the path of an attached node, extended by `tokens`.
Tip Forest::extend(NodeState& node, std::span<const Token> tokens) {
  Tip tip{cache_->fork(node.tip.cursor), node.tip.pending};
  for (const Token token : tokens) {
    if (tip.pending != kNoToken) cache_->advance(tip.cursor, tip.pending);
    tip.pending = token;
  }
  return tip;
}

// A node's parent is attached, since a run has started from it.
void Forest::attach(NodeState& node) {
  if (!node.tip.cursor.page) node.tip = extend(*node.parent, node.trace->tokens);
}

void Forest::detach(NodeState& node, Release how) {
  set_user_pin(node, false);
  if (node.tip.cursor.page) cache_->release(std::exchange(node.tip, {}).cursor, how);
  release(node.draft_cursor, how);
  node.loop_detector.reset();
}

draft::DraftCursor Forest::fork(const draft::DraftCursor& draft_cursor) {
  if (draft_cursor.in_cache.page) draft_cache_->fork(draft_cursor.in_cache);
  return {draft_cursor.length, draft_cursor.in_cache, draft_cursor.first};
}

void Forest::release(draft::DraftCursor& draft_cursor, Release how) {
  if (draft_cursor.anchor) draft_cache_->move_anchor(draft_cursor.anchor, nullptr, false);
  if (draft_cursor.in_cache.page) draft_cache_->release(draft_cursor.in_cache, how);
  draft_cursor = {};
}

void Forest::prune(NodeState& top) {
  if (top.pruned || top.tree->closed) return;
  std::vector<NodeState*> subtree{&top};
  for (std::size_t i = 0; i < subtree.size(); ++i) {
    std::ranges::copy_if(subtree[i]->children, std::back_inserter(subtree),
                         [](const NodeState* child) { return !child->pruned; });
  }
  // Children go first, while their parents are still attached.
  for (NodeState* node : std::views::reverse(subtree)) {
    node->pruned = true;
    while (!node->runs.empty())
      interrupt(*std::shared_ptr(node->runs.front()), FinishReason::kPruned);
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
  // This loop goes by index, since cancelled runs add nodes.
  for (std::size_t i = 0; i < tree.nodes.size(); ++i) {  // NOLINT(modernize-loop-convert)
    NodeState& node = tree.nodes[i];
    while (!node.runs.empty()) cancel(*std::shared_ptr(node.runs.front()));
    detach(node, Release::kKeep);
  }
  tree.namespace_quota.reset();
  quotas_.forget_if_unused(tree.cache_namespace);
}

void Forest::close_all() {
  while (!open_trees_.empty()) close(**open_trees_.begin());
}

void Forest::report(Stats& stats) const {
  stats.weight_version = weight_version_;
  stats.tokens_cached = tokens_cached_;
  stats.tokens_generated = tokens_generated_;
}

}  // namespace reasoning_core
