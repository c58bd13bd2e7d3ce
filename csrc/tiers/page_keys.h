#pragma once

#include <ranges>
#include <vector>

#include "cache/radix_tree.h"

namespace reasoning_core {

// Computes the keys that name blocks on disk and in a remote store. A key is a SHA-256 chain over
// the storage's identity (the model and its arithmetic), the namespace, and every token of the path
// up to the block's last position.
class PageKeys {
 public:
  PageKeys(const RadixTree& tree, const Digest& identity) : tree_(&tree), identity_(&identity) {}

  // Returns the key for the KV of the block's first `positions` positions. The keys of full pages
  // are remembered in their blocks, so each is computed once.
  Digest of(Block* block, int positions = kPageTokens) {
    Page* const page = block->page;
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
    return last_full == page ? block->key
                             : chained(last_full->kv.key, page->own_tokens().first(positions));
  }

 private:
  template <class Items>
  static Digest chained(const Digest& above, const Items& items) {
    return Sha256().add_list(above).add_list(items).finish();
  }

  const RadixTree* tree_;
  const Digest* identity_;
  // of() lists here the pages whose keys it has to compute. It is a member to save allocations.
  std::vector<Page*> unkeyed_;
};

}  // namespace reasoning_core
