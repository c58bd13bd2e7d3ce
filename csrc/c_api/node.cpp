#include <algorithm>

#include "c_api/boundary.h"

using namespace reasoning_core;
using namespace reasoning_core::c_api;

namespace {

const Node& node_of(const rc_node* handle) { return required(handle, "node")->node; }

}  // namespace

void rc_node_free(rc_node* node) { delete node; }

uint64_t rc_node_id(const rc_node* node) { return node ? node->node.id() : 0; }

rc_status rc_node_output(const rc_node* node, const rc_output** output) {
  return give(output, [&] { return new OwnedOutput(node_of(node).output()); });
}

rc_status rc_node_parent(const rc_node* node, rc_node** parent) {
  return give(parent, [&] {
    const std::optional<Node> above = node_of(node).parent();
    return above ? new rc_node{*above} : nullptr;
  });
}

rc_status rc_node_children(const rc_node* node, rc_node** children, size_t capacity,
                           size_t* count) {
  return guarded([&] {
    const auto places = list_of(children, capacity, "children");
    std::ranges::fill(places, nullptr);
    std::vector<Node> below = node_of(node).children();
    *required(count, "count") = below.size();
    give_each(places, std::move(below));
  });
}

rc_status rc_node_path(const rc_node* node, rc_token* tokens, size_t capacity, size_t* count) {
  return guarded([&] {
    const auto places = list_of(tokens, capacity, "tokens");
    const std::vector<Token> path = node_of(node).path_tokens();
    *required(count, "count") = path.size();
    std::copy_n(path.begin(), std::min(path.size(), capacity), places.begin());
  });
}

rc_status rc_node_is_pruned(const rc_node* node, int32_t* pruned) {
  return guarded([&] { *required(pruned, "pruned") = node_of(node).pruned() ? 1 : 0; });
}

rc_status rc_node_append(const rc_node* node, const rc_token* tokens, size_t count, rc_run** run) {
  return give(run,
              [&] { return new rc_run(node_of(node).append(list_of(tokens, count, "tokens"))); });
}

rc_status rc_node_at(const rc_node* node, int32_t count, rc_node** sibling) {
  return give(sibling, [&] { return new rc_node{node_of(node).at(count)}; });
}

rc_status rc_node_score(const rc_node* node, const rc_token* tokens, size_t count, rc_run** run) {
  return give(run,
              [&] { return new rc_run(node_of(node).score(list_of(tokens, count, "tokens"))); });
}

rc_status rc_node_next_logprobs(const rc_node* node, rc_run** run) {
  return give(run, [&] { return new rc_run(node_of(node).next_logprobs()); });
}

rc_status rc_node_hidden(const rc_node* node, int32_t layer, rc_run** run) {
  return give(run, [&] { return new rc_run(node_of(node).hidden(layer)); });
}

rc_status rc_node_prune(const rc_node* node) {
  return guarded([&] { node_of(node).prune(); });
}

rc_status rc_tree_set_quota(const rc_node* node, int64_t tokens) {
  return guarded([&] { node_of(node).set_tree_quota(unless_unset(tokens)); });
}

rc_status rc_tree_quota(const rc_node* node, int64_t* tokens) {
  return guarded(
      [&] { *required(tokens, "tokens") = node_of(node).tree_quota().value_or(RC_UNSET); });
}

rc_status rc_tree_save(const rc_node* node, const char* path) {
  return guarded([&] { node_of(node).save_tree(required(path, "path")); });
}

rc_status rc_tree_close(const rc_node* node) {
  return guarded([&] { node_of(node).close_tree(); });
}
