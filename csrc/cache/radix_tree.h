#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cache/page.h"
#include "cache/page_pool.h"

namespace reasoning_core {

enum class Release {
  kKeep,      // Pages that nobody else holds stay cached.
  kDiscard,   // Pages that nobody else has used are freed.
  kUndoKeep,  // The same, and an earlier kKeep of this path no longer counts as a use.
};

// Every token run that is held or cached, as a tree of pages for each namespace.
//
// The tree stores tokens, and KV is a cache of them: extending a path takes no slot, and a held
// page that is evicted stays in the tree to be restored or computed again. Equal paths always lead
// to one page, which is all that sharing between requests, branches and siblings needs.
//
// Slots are handed out only between steps. So anything else may happen while a step is in
// flight, even freeing the pages it writes to.
class RadixTree {
 public:
  explicit RadixTree(int device_pages, int host_pages = 0) : pool_(device_pages, host_pages) {}
  RadixTree(const RadixTree&) = delete;
  RadixTree& operator=(const RadixTree&) = delete;
  ~RadixTree();

  // These two return a held cursor, which must be released once.
  Cursor open(const std::string& cache_namespace);
  Cursor fork(Cursor cursor);
  void release(Cursor cursor, Release how);
  // Moves a held cursor on by one token, and its pin with it if it is `pinned`.
  void advance(Cursor& cursor, Token token, bool pinned = false);

  void pin(Cursor cursor);
  void unpin(Cursor cursor);
  // Pinned pages count whether they have a slot yet or not.
  int pinned() const { return pinned_; }
  static int pages_to_pin(Cursor cursor);

  // `change` is 1 or -1. The cursor must be held for as long as it is user_pinned.
  void change_user_pins(Cursor cursor, int change);

  // The page's slot has the KV of this many positions now, or will when the step in flight ends.
  void mark_computed(Block* block, int positions);
  // Takes the page's slot. The page goes too, unless it is held or has children.
  void evict(Block* block);
  struct Donor {
    Page* page = nullptr;
    int positions = 0;
  };
  // The sibling that has the KV of the most of the page's first `positions` tokens.
  static Donor find_donor(const Page* page, int positions);
  // The same, where a sibling has the KV of its first `available(sibling)` positions.
  static Donor find_donor(const Page* page, int positions,
                          const std::function<int(const Page*)>& available);

  void clear_cached();
  // After a failed step, when no slot's contents can be trusted.
  void drop_all_kv();

  const PagePool& pool() const { return pool_; }
  PagePool& pool() { return pool_; }
  const std::string& namespace_of(const Page* root) const { return namespaces_.at(root); }
  // From position `first` on.
  static std::vector<Token> path_tokens(Cursor cursor, int first = 0);
  // The path's first `length` tokens, as a cursor that is not held.
  static Cursor shortened(Cursor cursor, int length);
  // Of the namespace and the path's tokens. Only guesses may rest on it.
  static std::uint64_t path_hash(Cursor cursor);
  // Throws if an invariant is broken. It visits every page.
  void check_integrity(int slots_in_transit = 0) const;

 private:
  std::unique_ptr<Page> new_page();
  Page* page_after(Cursor cursor, Token token);
  void hold(Page* page);
  void erase(Page* page);
  std::vector<Page*> all_pages() const;  // Parents before their children.

  PagePool pool_;
  std::map<std::string, Page*> roots_;
  std::map<const Page*, std::string> namespaces_;
  std::map<std::string, Tenant> tenants_;
  std::vector<std::unique_ptr<Page>> spare_;  // Reused, to keep free() out of a prune.
  int pinned_ = 0;
};

}  // namespace reasoning_core
