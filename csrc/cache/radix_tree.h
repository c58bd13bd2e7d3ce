#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cache/checkpoints.h"
#include "cache/page.h"
#include "cache/page_pool.h"

namespace reasoning_core {

// Says what RadixTree::release() does with the pages of a path that nothing else holds.
enum class Release {
  // The pages stay cached.
  kKeep,
  // The pages are freed, except for those on a path that was released with kKeep.
  kDiscard,
  // One earlier kKeep of this path is cancelled, and then the pages are treated as by kDiscard.
  kUndoKeep,
};

// The prefix cache. It stores every path of tokens that is held or cached, as one tree of pages for
// each namespace. A cursor names a path. A hold keeps the path's tokens in the tree, and a pin,
// which a running run takes, also protects the path's KV from eviction.
//
// The tree stores tokens, and KV is a cache of them: extending a path takes no slot, and a held
// page whose block is evicted stays in the tree, to be restored or computed again. Equal paths
// always lead to one page, and all sharing between requests, branches and siblings follows from
// that.
//
// Slots are handed out only between steps. So anything else may happen while a step is in flight,
// even freeing the pages that the step writes to. The tree has no lock of its own.
class RadixTree {
 public:
  explicit RadixTree(int device_pages, int host_pages = 0, PartSizes parts = {})
      : pool_(device_pages, host_pages),
        checkpoints_(pool_, parts),
        most_pages_(parts.most_pages_in(pool_.capacity())) {}
  RadixTree(const RadixTree&) = delete;
  RadixTree& operator=(const RadixTree&) = delete;
  ~RadixTree();

  // Returns a held cursor for the namespace's empty path. The caller must release it once.
  Cursor open(const std::string& cache_namespace);
  // Returns another hold on the cursor's path. The caller must release it once.
  Cursor fork(Cursor cursor);
  void release(Cursor cursor, Release how);
  // Extends a held cursor's path by one token. Pass `pinned` if the cursor is pinned, so that its
  // pin moves with it.
  void advance(Cursor& cursor, Token token, bool pinned = false);

  // Protects the KV of a held cursor's whole path from eviction, until unpin().
  void pin(Cursor cursor);
  void unpin(Cursor cursor);
  // Counts the pinned blocks, whether or not they have a slot yet.
  int pinned() const { return pinned_ + checkpoints_.pinned(); }
  // Counts the pages at the end of a path that have exactly so many pins.
  static int pages_with_pins(Cursor path, int pins);
  // Returns how much pinned() would grow if the path, and an anchor on this page, were pinned.
  int slots_to_pin(Cursor path, const Page* anchor) const {
    return pages_with_pins(path, 0) + checkpoints_.slots_to_pin(anchor);
  }
  // Returns the pages of the longest path that fits the pool.
  int most_pages() const { return most_pages_; }

  // A run's anchor is the page at which its rows go on, which may be far behind its cursor. The
  // anchor holds that page with its checkpoint and its recent part. This moves the anchor, and its
  // pin on those parts if it is `pinned`. A null page stands for no anchor, and a model without
  // parts never has one.
  void move_anchor(Page*& anchor, Page* page, bool pinned);
  void pin_anchor(Page* anchor);
  void unpin_anchor(Page* anchor);
  const Checkpoints& checkpoints() const { return checkpoints_; }
  Checkpoints& checkpoints() { return checkpoints_; }
  const PartSizes& part_sizes() const { return checkpoints_.sizes(); }

  // Adds a user pin to the path if `change` is 1, or removes one if it is -1. The cursor must be
  // held for as long as it has the user pin.
  void change_user_pins(Cursor cursor, int change);

  // Records that the block's slot has the KV of this many positions, or will have when the step in
  // flight ends. A block that is full is queued for the disk and the remote store.
  void mark_computed(Block* block, int positions);
  // Takes the block's slot away. Its page is erased too, unless the page is held or has children,
  // and so is each ancestor that is left with no hold, slot or child.
  void evict(Block* block);
  // A donor is a sibling from which a page can copy the KV of its first `positions` tokens. `page`
  // is null if no sibling has any of that KV.
  struct Donor {
    Page* page = nullptr;
    int positions = 0;
  };
  // Returns the sibling that has KV for the longest prefix of the page's first `positions` tokens.
  static Donor find_donor(const Page* page, int positions);
  // This overload takes a sibling to have the KV of its first `available(sibling)` positions, so it
  // can find KV that is not in a slot.
  static Donor find_donor(const Page* page, int positions,
                          const std::function<int(const Page*)>& available);

  // Evicts every block that is not held.
  void clear_cached();
  // Takes every slot away, and keeps the tokens of the held pages. Their copies on disk and in the
  // remote store can still be found.
  void drop_all_kv();
  // Does the same for new weights. A held page also forgets its record and its key, which would
  // lead to the old weights' KV.
  void drop_all_kv_and_keys();

  const PagePool& pool() const { return pool_; }
  PagePool& pool() { return pool_; }
  const std::string& namespace_of(const Page* root) const { return namespaces_.at(root); }
  // Returns the path's tokens from position `first` to its end.
  static std::vector<Token> path_tokens(Cursor cursor, int first = 0);
  // Returns a cursor for the path's first `length` tokens. That cursor has no hold of its own.
  static Cursor shortened(Cursor cursor, int length);
  // Returns a hash of the namespace and the path's tokens. Hashes can collide, so only drafts may
  // depend on this one, and never a run's output.
  static std::uint64_t path_hash(Cursor cursor);
  // Visits every page, and throws if an invariant is broken. Transfers and drafts have borrowed
  // exactly `borrowed_slots`, which are neither free nor in a block.
  void check_integrity(int borrowed_slots) const;

 private:
  std::unique_ptr<Page> new_page();
  Siblings::iterator add_child(Page* parent, Siblings::iterator hint, Page* child);
  // Returns the page in which the cursor's path ends once `token` is added, and creates that page
  // if necessary.
  Page* page_after(Cursor cursor, Token token);
  void hold(Page* page);
  void erase(Page* page);
  // Returns every page, with parents before their children.
  std::vector<Page*> all_pages() const;
  void drop_blocks(Page* page);

  PagePool pool_;
  Checkpoints checkpoints_;
  int most_pages_;
  std::map<std::string, Page*> roots_;
  std::map<const Page*, std::string> namespaces_;
  std::map<std::string, Tenant> tenants_;
  // Erased pages are kept here for reuse, so that a prune does not spend time in free().
  std::vector<std::unique_ptr<Page>> recycled_;
  // The entries that those pages had among their siblings are kept for the same reason.
  std::vector<Siblings::node_type> recycled_entries_;
  int pinned_ = 0;
};

}  // namespace reasoning_core
