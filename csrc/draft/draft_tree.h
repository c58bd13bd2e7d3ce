#pragma once

#include <span>
#include <vector>

#include "draft/suffix.h"

namespace reasoning_core::draft {

// Guesses at how a path goes on. Node 0 is the path's last token, and parents precede children.
class DraftTree {
 public:
  static constexpr int kNoNode = -1;
  static constexpr int kMostVerified = 15;

  struct Node {
    Context context;  // It ends with the node's token.
    int parent = kNoNode;
    int depth = 0;
    float odds = 1;    // That it is right if its parent is.
    float chance = 1;  // That it and all above it are right.
    bool asked_suffix = false;
    int candidates = -1;  // For its owner: where a model's guesses at its children are.
    bool chosen = false;

    Token token() const { return context.tokens.front(); }
  };

  void reset(const Context& context, int most_depth);
  void clear() { nodes.clear(); }
  int child(int parent, Token token) const;
  bool may_grow(int node) const { return nodes[node].depth < most_depth_; }
  // They replace what was thought of the node's children. Those below `floor` are not added.
  void set_children(int parent, std::span<const Guess> guesses, float floor);
  // Asks the suffix drafter, best first, until nothing more could be among the `most` likeliest.
  void grow(const SuffixDrafter& suffix, const Scope& scope, int most, float floor);
  // The `most` likeliest guesses from `floor` up, in that order, which puts parents first.
  void rank(int most, float floor, std::vector<int>& ranked) const;

  std::vector<Node> nodes;

 private:
  int most_depth_ = 0;
};

}  // namespace reasoning_core::draft
