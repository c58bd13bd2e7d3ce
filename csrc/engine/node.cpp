#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/fail.h"
#include "base/numeric.h"
#include "decode/checks.h"
#include "decode/saved_tree.h"
#include "engine/core.h"
#include "reasoning_core/engine.h"

namespace reasoning_core {
namespace {

// A parent was asked for before its children, so it comes before them.
std::vector<NodeState*> nodes_by_id(TreeState& tree) {
  std::vector<NodeState*> nodes;
  for (NodeState& node : tree.nodes) {
    if (!node.is_origin()) nodes.push_back(&node);
  }
  std::ranges::sort(nodes, {}, &NodeState::id);
  return nodes;
}

Delta last_turn(const NodeState& end, bool keeps_stop = false) {
  std::vector<const TextDecoder*> turn;
  for (const Trace* trace : traces_to(end)) {
    turn.push_back(&trace->text);
    if (trace->starts_turn) turn.clear();
  }
  return TextDecoder::read_path(turn, keeps_stop);
}

std::unique_lock<std::mutex> lock_to_use(EngineCore& core, const NodeState& node) {
  auto lock = core.lock_for_work();
  Forest::check_usable(node);
  return lock;
}

std::shared_ptr<RunState> start_query(EngineCore& core, NodeState& node,
                                      const std::shared_ptr<QueryRun>& query) {
  const auto lock = lock_to_use(core, node);
  core.forest().check_queue_room(1);
  core.forest().start_query(node, query);
  return query;
}

// Starts a query about the last token of the node's path.
std::shared_ptr<RunState> query_end(EngineCore& core, NodeState& node,
                                    const std::shared_ptr<QueryRun>& query) {
  core.forest().check_fits(node.trace->path_length, "the path");
  return start_query(core, node, query);
}

}  // namespace

Node::Node(std::shared_ptr<TreeOwner> tree, NodeState* state)
    : tree_(std::move(tree)), state_(state) {}

Output Node::output() const { return state_->trace->output(); }

std::uint64_t Node::id() const { return state_->id; }

std::optional<Node> Node::parent() const {
  if (state_->parent->is_origin()) return std::nullopt;
  return Node(tree_, state_->parent);
}

std::vector<Node> Node::children() const {
  std::vector<Node> children;
  const auto lock = tree_->core().lock();
  children.reserve(state_->children.size());
  for (NodeState* child : state_->children) children.push_back({tree_, child});
  return children;
}

std::vector<Run> Node::runs() const {
  std::vector<Run> runs;
  const auto lock = tree_->core().lock();
  for (const auto& run : state_->runs) {
    if (run->as_sampling()) runs.push_back({tree_, run});
  }
  return runs;
}

std::vector<Token> Node::path_tokens() const {
  std::vector<Token> tokens;
  for (const Trace* trace : traces_to(*state_)) {
    tokens.insert(tokens.end(), trace->tokens.begin(), trace->tokens.end());
  }
  return tokens;
}

std::string Node::path_text() const {
  std::string text;
  for (const Trace* trace : traces_to(*state_)) text += trace->text.raw_text();
  return text;
}

std::string Node::path_answer() const { return last_turn(*state_).text; }

std::string Node::path_reasoning() const { return last_turn(*state_).reasoning; }

Markup Node::path_markup(bool keeps_stop) const { return last_turn(*state_, keeps_stop).markup; }

bool Node::pruned() const {
  const auto lock = tree_->core().lock();
  return state_->pruned;
}

bool Node::starts_turn() const { return state_->trace->starts_turn; }

Run Node::append(std::span<const Token> tokens, int history) const {
  EngineCore& core = tree_->core();
  core.forest().check_fits(state_->trace->path_length + tokens.size(), "the path with this append");
  check_tokens(tokens, core.model().vocabulary, "the append");
  check_range("history", history, 0, count_of(tokens));
  Trace trace = state_->trace->followed_by(tokens, core.model().vocabulary, history);
  const auto lock = lock_to_use(core, *state_);
  core.forest().check_queue_room(1);
  return {tree_, core.forest().start_prefill(*state_, std::move(trace))};
}

Node Node::at(int count) const {
  const int own = count_of(state_->trace->tokens);
  const int least = state_->parent->is_origin() ? 1 : 0;
  if (count < least || count > own) {
    fail(ErrorCode::kArgument, "at() takes from ", least, " to the node's own ", own,
         " tokens, got ", count);
  }
  EngineCore& core = tree_->core();
  Trace trace = state_->trace->prefix(*state_->parent->trace, count, core.model().vocabulary);
  const auto lock = lock_to_use(core, *state_);
  return {tree_, &core.forest().add_node(*state_->parent, std::move(trace))};
}

Run Node::score(std::span<const Token> tokens) const {
  EngineCore& core = tree_->core();
  core.forest().check_fits(state_->trace->path_length + tokens.size(), "the path to score");
  check_tokens(tokens, core.model().vocabulary, "the text to score");
  return {tree_, start_query(core, *state_, std::make_shared<ScoreQuery>(tokens))};
}

Run Node::next_logprobs() const {
  return {tree_, query_end(tree_->core(), *state_, std::make_shared<NextLogprobsQuery>())};
}

Run Node::hidden(int layer) const {
  EngineCore& core = tree_->core();
  return {tree_, query_end(core, *state_,
                           std::make_shared<HiddenStateQuery>(
                               checked_layer(layer, core.model().spec),
                               std::vector{state_->trace->path_length - 1}))};
}

Run Node::routed_experts() const {
  check_has_experts(tree_->core().model().spec);
  return {tree_, query_end(tree_->core(), *state_, std::make_shared<RoutedExpertsQuery>())};
}

void Node::prune() const {
  const auto lock = tree_->core().lock_to_end_work();
  tree_->core().forest().prune(*state_);
}

void Node::pin(bool pinned) const {
  EngineCore& core = tree_->core();
  const auto lock = lock_to_use(core, *state_);
  core.forest().set_user_pin(*state_, pinned);
  if (pinned) core.tiers().prefetch(core.forest().path_of(*state_));
}

void Node::prefetch() const {
  EngineCore& core = tree_->core();
  const auto lock = lock_to_use(core, *state_);
  core.tiers().prefetch(core.forest().path_of(*state_));
}

void Node::offload() const {
  EngineCore& core = tree_->core();
  const auto lock = lock_to_use(core, *state_);
  core.forest().set_user_pin(*state_, false);
  core.tiers().offload(core.forest().path_of(*state_));
}

std::vector<Node> Node::tree_nodes() const {
  std::vector<Node> nodes;
  const auto lock = tree_->core().lock();
  for (NodeState* node : nodes_by_id(tree_->state())) nodes.push_back({tree_, node});
  return nodes;
}

void Node::save_tree(const std::filesystem::path& path, const std::string& note) const {
  SavedTree saved{.note = note};
  {
    const auto lock = tree_->core().lock();
    saved.cache_namespace = tree_->state().cache_namespace;
    saved.priority = tree_->state().priority;
    saved.last_id = tree_->state().last_id;
    saved.quota = tree_->state().quota.left;
    std::unordered_map<const NodeState*, int> numbers{{&tree_->state().nodes.front(), -1}};
    for (const NodeState* node : nodes_by_id(tree_->state())) {
      numbers[node] = count_of(saved.nodes);
      saved.nodes.push_back({node->id, numbers.at(node->parent), node->pruned, node->trace});
    }
  }
  write_saved_tree(path, saved, tree_->core().model().vocabulary);
}

void Node::set_tree_quota(std::optional<std::int64_t> tokens) const {
  const auto lock = tree_->core().lock_to_end_work();
  tree_->state().quota.set(tokens);
  if (tokens == 0) tree_->core().forest().end_runs_without_quota();
}

std::optional<std::int64_t> Node::tree_quota() const {
  const auto lock = tree_->core().lock();
  return tree_->state().quota.left;
}

void Node::close_tree() const {
  if (tree_->core().in_forked_child()) return;
  const auto lock = tree_->core().lock_to_end_work();
  tree_->core().forest().close(tree_->state());
}

}  // namespace reasoning_core
