#pragma once

#include <span>
#include <vector>

#include "draft/suffix.h"

namespace reasoning_core::draft {

// The drafts for one run in one step, as a tree of the ways in which the run's path may continue.
// Node 0 is the path's last token, and parents precede their children in `nodes`. The drafters add
// nodes, the Speculator chooses some of them, and the target model verifies those.
class DraftTree {
 public:
  static constexpr int kNoNode = -1;
  // A step verifies at most this many drafts for one run.
  static constexpr int kMostVerified = 15;

  struct Node {
    // The context ends with the node's own token.
    Context context;
    int parent = kNoNode;
    int depth = 0;
    // This is the probability that the node is accepted, given that its parent is.
    float conditional_probability = 1;
    // This is the probability that the node and all its ancestors are accepted.
    float probability = 1;
    // This is true once the suffix drafter has been asked for the node's children.
    bool asked_suffix = false;
    // If a draft model has predicted the node's children, this is the index at which the Speculator
    // stores that prediction.
    int prediction = -1;
    // This is true if the step is to verify the node.
    bool chosen = false;

    Token token() const { return context.tokens.front(); }
  };

  // Leaves only node 0, and limits the depth to which the tree may grow.
  void reset(const Context& context, int most_depth);
  void clear() { nodes.clear(); }
  // Returns the parent's child that has this token, or kNoNode.
  int child(int parent, Token token) const;
  bool may_grow(int node) const { return nodes[node].depth < most_depth_; }
  // Replaces the probabilities of the parent's children by those of the candidates, and updates
  // their descendants. An existing child that is not a candidate gets the probability 0. A new
  // child is added only if its `probability` would be at least `min_probability`.
  void set_children(int parent, std::span<const Candidate> candidates, float min_probability);
  // Adds children from the suffix drafter, to the most probable nodes first. It stops when no new
  // node could be among the `most` most probable, or could reach `min_probability`.
  void grow(const SuffixDrafter& suffix, const Scope& scope, int most, float min_probability);
  // Fills `ranked` with up to `most` nodes that reach `min_probability`, leaving out node 0. The
  // most probable come first, which puts parents before their children.
  void rank(int most, float min_probability, std::vector<int>& ranked) const;

  std::vector<Node> nodes;

 private:
  int most_depth_ = 0;
};

}  // namespace reasoning_core::draft
