// Users' trees and their nodes, as the engine keeps them. The engine's mutex guards all of it,
// except that a node's parent, id and trace never change, and may be read without the mutex.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "backend/step.h"
#include "decode/loop_detector.h"
#include "decode/quota.h"
#include "decode/trace.h"
#include "draft/draft_run.h"

namespace reasoning_core {

struct RunState;
struct TreeState;

// A tip is where a node's path ends in the cache. The path's last token is pending, which means
// that it stays outside the cache. That token's row gives the next token's logits, so it is
// computed by the node's children, and is freed when they are pruned.
struct Tip {
  Cursor cursor;
  Token pending = kNoToken;
};

struct NodeState {
  TreeState* tree = nullptr;
  // Only the tree's origin has no parent.
  NodeState* parent = nullptr;
  // Ids rise in the order in which nodes were asked for.
  std::uint64_t id = 0;
  std::shared_ptr<const Trace> trace;
  // This is the number of tokens in the tree's root.
  int prompt_length = 0;

  std::vector<NodeState*> children;
  // These are the runs that start from this node and have not ended. The node owns them.
  std::list<std::shared_ptr<RunState>> runs;
  // The node is attached while its tip holds a page. The node of a cancelled run is not attached
  // until it is used, so that its pages count as merely cached.
  Tip tip;
  draft::DraftCursor draft_cursor;
  // If a loop governor has come this way, this is its state at the node's end.
  std::unique_ptr<LoopDetector> loop_detector;
  bool pruned = false;
  bool user_pinned = false;
  // This is true if the node's run was cancelled. Pruning the node then frees what the run cached.
  bool left_pages_cached = false;

  bool is_origin() const { return parent == nullptr; }
};

// A tree owns its nodes side by side, so that a deep tree is not destroyed by recursion.
struct TreeState {
  // The first node is the origin, which is an empty node above the root.
  std::deque<NodeState> nodes;
  std::string cache_namespace;
  // No other tree of this engine has had the same number.
  std::uint64_t number = 0;
  std::uint64_t last_id = 0;
  std::int64_t tokens_generated = 0;
  Quota quota;
  // The tree lets go of its namespace's quota when it closes.
  std::shared_ptr<Quota> namespace_quota;
  // The tree's prefills and queries have this priority. A sampling run has its own.
  int priority = 0;
  bool closed = false;
  // This is true for a request, which is a tree that exists for the sake of one run.
  bool closes_with_run = false;
};

// Returns the traces of the nodes on a path, from the root down.
inline std::vector<const Trace*> traces_to(const NodeState& last) {
  std::vector<const Trace*> path;
  for (const NodeState* node = &last; !node->is_origin(); node = node->parent)
    path.push_back(node->trace.get());
  std::ranges::reverse(path);
  return path;
}

}  // namespace reasoning_core
