#include "draft/draft_tree.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core::draft {

void DraftTree::reset(const Context& context, int most_depth) {
  nodes.assign(1, {context});
  most_depth_ = std::min(most_depth, kMostVerified);
}

int DraftTree::child(int parent, Token token) const {
  for (int node = parent + 1; node < count_of(nodes); ++node) {
    if (nodes[node].parent == parent && nodes[node].token() == token) return node;
  }
  return kNoNode;
}

void DraftTree::set_children(int parent, std::span<const Candidate> candidates,
                             float min_probability) {
  for (Node& node : nodes) {
    if (node.parent == parent) node.conditional_probability = 0;
  }
  for (const auto [token, conditional_probability] : candidates) {
    if (const int known = child(parent, token); known != kNoNode) {
      nodes[known].conditional_probability = conditional_probability;
    } else if (nodes[parent].probability * conditional_probability >= min_probability) {
      nodes.push_back({nodes[parent].context.then(token), parent, nodes[parent].depth + 1,
                       conditional_probability});
    }
  }
  for (Node& node : std::span(nodes).subspan(parent + 1)) {
    node.probability = nodes[node.parent].probability * node.conditional_probability;
  }
}

void DraftTree::grow(const SuffixDrafter& suffix, const Scope& scope, int most,
                     float min_probability) {
  while (true) {
    int best = kNoNode;
    for (int node = 0; node < count_of(nodes); ++node) {
      if (nodes[node].asked_suffix || !may_grow(node) || nodes[node].probability < min_probability)
        continue;
      if (best == kNoNode || nodes[node].probability > nodes[best].probability) best = node;
    }
    if (best == kNoNode) return;
    const auto as_likely = [&](const Node& node) {
      return node.probability >= nodes[best].probability;
    };
    if (std::ranges::count_if(nodes, as_likely) > most) return;
    nodes[best].asked_suffix = true;
    const Candidates candidates = suffix.guess(scope, nodes[best].context);
    set_children(best, candidates.items(), min_probability);
  }
}

void DraftTree::rank(int most, float min_probability, std::vector<int>& ranked) const {
  ranked.clear();
  for (int node = 1; node < count_of(nodes); ++node) {
    if (nodes[node].probability >= min_probability) ranked.push_back(node);
  }
  std::ranges::sort(ranked, {},
                    [&](int node) { return std::pair(-nodes[node].probability, node); });
  ranked.resize(std::min(most, count_of(ranked)));
}

}  // namespace reasoning_core::draft
