#pragma once

#include <ranges>
#include <utility>
#include <vector>

#include "cache/radix_tree.h"

namespace reasoning_core {

// Computes the keys that name blocks on disk and in a remote store. A key is a SHA-256 chain over
// the storage's identity (the model and its arithmetic), the namespace, and every token of the path
// up to the block's last position.
class PageKeys {
 public:
  PageKeys(const RadixTree& tree, const Digest& identity) : tree_(&tree), identity_(&identity) {}

  // Returns the key for the block's first `positions` positions. The keys of full blocks are
  // remembered, so each is computed once. A part's block has a key only once it is full.
  Digest of(Block* block, int positions = kPageTokens) {
    if (!block->part) return of_kv(block->page, positions);
    if (!std::exchange(block->has_key, true)) {
      // Tokens are never negative, so this differs from the key of any child page.
      const Token kind = block->part == &block->page->state ? -2 : -1;
      block->key = chained(of_kv(block->page, kPageTokens), std::array{kind, block->index_in_part});
    }
    return block->key;
  }

 private:
  template <class Items>
  static Digest chained(const Digest& above, const Items& items) {
    return Sha256().add_list(above).add_list(items).finish();
  }

  Digest of_kv(Page* page, int positions) {
    Page* const last_full = positions == kPageTokens ? page : page->parent;
    unkeyed_.clear();
    for (Page* above = last_full; !above->kv.has_key; above = above->parent) {
      unkeyed_.push_back(above);
      if (above->is_root()) break;
    }
    for (Page* next : std::views::reverse(unkeyed_)) {
      next->kv.key = next->is_root() ? chained(*identity_, tree_->namespace_of(next))
                                     : chained(next->parent->kv.key, next->tokens);
      next->kv.has_key = true;
    }
    return last_full == page ? page->kv.key
                             : chained(last_full->kv.key, page->own_tokens().first(positions));
  }

  const RadixTree* tree_;
  const Digest* identity_;
  // of() lists here the pages whose keys it has to compute. It is a member to save allocations.
  std::vector<Page*> unkeyed_;
};

}  // namespace reasoning_core
