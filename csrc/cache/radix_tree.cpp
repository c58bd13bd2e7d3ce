#include "cache/radix_tree.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/hash.h"
#include "base/numeric.h"
#include "base/tenant_name.h"

namespace reasoning_core {

bool ByTokens::operator()(const Page* a, const Page* b) const {
  return (*this)(a, b->own_tokens());
}

bool ByTokens::operator()(const Page* page, std::span<const Token> tokens) const {
  return std::ranges::lexicographical_compare(page->own_tokens(), tokens);
}

RadixTree::~RadixTree() {
  for (const Page* page : all_pages()) delete page;
}

Cursor RadixTree::open(const std::string& cache_namespace) {
  Page*& root = roots_[cache_namespace];
  if (!root) {
    root = new_page().release();
    const Digest digest = Sha256().add_list(cache_namespace).finish();
    std::memcpy(&root->hash_before, digest.data(), sizeof root->hash_before);
    namespaces_[root] = cache_namespace;
    root->tenant = &tenants_[tenant_name(cache_namespace)];
    ++root->tenant->roots;
  }
  return fork({root, 0});
}

Cursor RadixTree::fork(Cursor cursor) {
  hold(cursor.page);
  return cursor;
}

void RadixTree::hold(Page* page) {
  for (Page* above = page; above && above->holds++ == 0; above = above->parent)
    pool_.update_lru(above);
  checkpoints_.count_cursor(page, 1);
}

// Children enter the LRU lists before their parents, so eviction takes a path from its end.
void RadixTree::release(Cursor cursor, Release how) {
  if (how == Release::kKeep) {
    ++cursor.page->keepers;
    checkpoints_.keep(cursor.page);
  }
  checkpoints_.count_cursor(cursor.page, -1);
  if (how == Release::kUndoKeep && cursor.page->keepers > 0) --cursor.page->keepers;
  for (Page* page = cursor.page; page && --page->holds == 0;) {
    Page* parent = page->parent;
    if (page->children.empty() && (page->keepers == 0 || page->kv.slot == kNoSlot)) {
      erase(page);
    } else {
      pool_.update_lru(page);
    }
    page = parent;
  }
}

Page* RadixTree::page_after(Cursor cursor, Token token) {
  Page* page = cursor.page;
  const int offset = cursor.length % kPageTokens;
  if (offset > 0) {
    // No sibling's tokens start with all of this page's tokens, so a token can be appended at the
    // page's end without a search.
    if (page->count == offset) page->tokens[page->count++] = token;
    if (page->tokens[offset] == token) return page;
  }
  std::array<Token, kPageTokens> tokens{};
  std::copy_n(page->tokens.begin(), offset, tokens.begin());
  tokens[offset] = token;
  const auto wanted = std::span<const Token>(tokens).first(offset + 1);

  Page* parent = offset > 0 ? page->parent : page;
  const auto place = parent->children.lower_bound(wanted);
  if (place != parent->children.end() && common_prefix(wanted, (*place)->own_tokens()) > offset) {
    return *place;
  }
  std::unique_ptr<Page> fresh = new_page();
  fresh->parent = parent;
  fresh->tenant = parent->tenant;
  fresh->index = parent->index + 1;
  fresh->count = offset + 1;
  fresh->tokens = tokens;
  fresh->hash_before = offset > 0 ? page->hash_before : path_hash(cursor);
  fresh->place = add_child(parent, place, fresh.get());
  return fresh.release();
}

void RadixTree::advance(Cursor& cursor, Token token, bool pinned) {
  const Cursor before = cursor;
  cursor = {page_after(before, token), before.length + 1};
  if (cursor.page == before.page) return;
  hold(cursor.page);
  if (pinned) {
    pin(cursor);
    unpin(before);
  }
  release(before, Release::kDiscard);
}

void RadixTree::pin(Cursor cursor) {
  for (Page* page = cursor.page; !page->is_root() && page->pins++ == 0; page = page->parent) {
    ++pinned_;
    ++page->tenant->pinned;
    // The walk goes upwards, so this lists a path's pinned blocks from the root down.
    pool_.update_lru(&page->kv, true);
  }
}

void RadixTree::unpin(Cursor cursor) {
  for (Page* page = cursor.page; !page->is_root() && --page->pins == 0; page = page->parent) {
    --pinned_;
    --page->tenant->pinned;
    page->path_ready = false;
    pool_.update_lru(&page->kv);
  }
}

int RadixTree::pages_with_pins(Cursor path, int pins) {
  const Page* page = path.page;
  while (!page->is_root() && page->pins == pins) page = page->parent;
  return path.page->index - page->index;
}

void RadixTree::move_anchor(Page*& anchor, Page* page, bool pinned) {
  if (page && (page->is_root() || !part_sizes().any())) page = nullptr;
  Page* const before = std::exchange(anchor, page);
  if (page == before) return;
  if (page) {
    hold(page);
    checkpoints_.count_anchor(page, 1);
    if (pinned) pin_anchor(page);
  }
  if (!before) return;
  if (pinned) unpin_anchor(before);
  checkpoints_.count_anchor(before, -1);
  release({before, 0}, Release::kDiscard);
}

void RadixTree::pin_anchor(Page* anchor) {
  if (anchor) checkpoints_.count_pin(anchor, 1);
}

void RadixTree::unpin_anchor(Page* anchor) {
  if (anchor) checkpoints_.count_pin(anchor, -1);
}

void RadixTree::change_user_pins(Cursor cursor, int change) {
  for (Page* page = cursor.page; page; page = page->parent) {
    page->user_pins += change;
    if (page->user_pins != (change > 0 ? 1 : 0)) return;
    page->for_each_block([this](Block* block) {
      if (!block->is_pinned()) pool_.update_lru(block);
    });
  }
}

void RadixTree::mark_computed(Block* block, int positions) {
  block->computed = positions;
  block->ever_computed = std::max(block->ever_computed, positions);
  if (positions == kPageTokens) pool_.queue_for_saving(block);
}

void RadixTree::evict(Block* block) {
  pool_.drop_kv(block);
  Page* page = block->page;
  while (page && is_useless(page)) {
    Page* parent = page->parent;
    erase(page);
    page = parent;
  }
}

void RadixTree::drop_blocks(Page* page) {
  pool_.drop_kv(&page->kv);
  checkpoints_.drop(page->recent);
  checkpoints_.drop(page->state);
}

void RadixTree::erase(Page* page) {
  drop_blocks(page);
  if (page->is_root()) {
    const std::string name = std::move(namespaces_.extract(page).mapped());
    roots_.erase(name);
    if (--page->tenant->roots == 0) tenants_.erase(tenant_name(name));
  } else {
    page->parent->keepers += page->keepers;
    recycled_entries_.push_back(page->parent->children.extract(page->place));
  }
  recycled_.emplace_back(page);
}

std::unique_ptr<Page> RadixTree::new_page() {
  if (recycled_.empty()) return std::make_unique<Page>();
  std::unique_ptr<Page> page = std::move(recycled_.back());
  recycled_.pop_back();
  std::destroy_at(page.get());
  std::construct_at(page.get());
  return page;
}

Siblings::iterator RadixTree::add_child(Page* parent, Siblings::iterator hint, Page* child) {
  if (recycled_entries_.empty()) return parent->children.insert(hint, child);
  Siblings::node_type entry = std::move(recycled_entries_.back());
  recycled_entries_.pop_back();
  entry.value() = child;
  return parent->children.insert(hint, std::move(entry));
}

RadixTree::Donor RadixTree::find_donor(const Page* page, int positions) {
  return find_donor(page, positions, [](const Page* sibling) { return sibling->kv.computed; });
}

RadixTree::Donor RadixTree::find_donor(const Page* page, int positions,
                                       const std::function<int(const Page*)>& available) {
  const auto wanted = page->own_tokens().first(positions);
  Donor best;
  // Siblings are sorted by their tokens, so the common prefix only shrinks with distance.
  const auto search = [&](auto sibling, const auto& end) {
    for (; sibling != end; ++sibling) {
      const int common = common_prefix(wanted, (*sibling)->own_tokens());
      if (common <= best.positions) return;
      const int usable = std::min(common, available(*sibling));
      if (usable > best.positions) best = {*sibling, usable};
    }
  };
  search(std::make_reverse_iterator(page->place), page->parent->children.rend());
  search(std::next(page->place), page->parent->children.end());
  return best;
}

void RadixTree::clear_cached() {
  for (const SlotRange* range : {&pool_.device, &pool_.host}) {
    while (Block* block = range->blocks(EvictionClass::kCached).oldest()) evict(block);
  }
}

void RadixTree::drop_all_kv() {
  clear_cached();
  for (Page* page : all_pages()) drop_blocks(page);
}

void RadixTree::drop_all_kv_and_keys() {
  drop_all_kv();
  for (Page* page : all_pages()) {
    pool_.release_record(&page->kv);
    page->kv.has_key = false;
  }
}

std::vector<Token> RadixTree::path_tokens(Cursor cursor, int first) {
  std::vector<Token> tokens(cursor.length - first);
  const Page* page = cursor.page;
  for (int end = cursor.length; end > first; page = page->parent) {
    const int begin = std::max(first, page->first_position());
    std::copy_n(&page->tokens[begin % kPageTokens], end - begin, &tokens[begin - first]);
    end = begin;
  }
  return tokens;
}

Cursor RadixTree::shortened(Cursor cursor, int length) {
  while (cursor.page->first_position() >= length) cursor.page = cursor.page->parent;
  return {cursor.page, length};
}

std::uint64_t RadixTree::path_hash(Cursor cursor) {
  const Page* page = cursor.page;
  std::uint64_t hash = page->hash_before;
  for (int i = 0; i < std::min(page->count, cursor.length - page->first_position()); ++i) {
    hash = hash_step(hash, page->tokens[i]);
  }
  return hash;
}

std::vector<Page*> RadixTree::all_pages() const {
  std::vector<Page*> pages;
  pages.reserve(roots_.size());
  for (const auto& [name, root] : roots_) pages.push_back(root);
  for (std::size_t i = 0; i < pages.size(); ++i) {
    const Page* page = pages[i];
    pages.insert(pages.end(), page->children.begin(), page->children.end());
  }
  return pages;
}

}  // namespace reasoning_core
