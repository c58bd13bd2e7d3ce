// A page is a node of the radix tree, and holds the tokens at 32 consecutive positions of a path.
// What the model computed for those tokens is in the page's blocks.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "cache/block.h"
#include "reasoning_core/token.h"

namespace reasoning_core {

constexpr int kPageTokens = 32;

constexpr int pages_for(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

// A tenant counts the pinned slots of one namespace, under all its salts. It lasts as long as the
// namespace has pages.
struct Tenant {
  int roots = 0;
  int pinned = 0;
};

struct ByTokens {
  using is_transparent = void;
  bool operator()(const Page* a, const Page* b) const;
  bool operator()(const Page* page, std::span<const Token> tokens) const;
};
// No page's tokens are a prefix of a sibling's, so adding tokens to one never changes the order.
using Siblings = std::set<Page*, ByTokens>;

// Tiers notes this on a page. The note is valid while `number` is that of the current round.
struct RoundNote {
  std::uint64_t number = 0;
  // A step can use or compute this page and all the pages above it.
  bool usable = false;
};

// StepBuilder notes this on a page. The note is valid while `number` is that of the current step.
struct StepNote {
  std::uint64_t number = 0;
  // This is the page's place in Step::pages.
  int index = 0;
  // Earlier steps computed this many of the page's positions.
  int computed_before = 0;
};

// Layers with a window or a recurrent state keep nothing in a page's KV block. They use two further
// parts, which only the rows nearby read, and which most pages therefore lack. Each is cut into
// blocks, so that one pool serves everything. Checkpoints keeps these accounts.
struct Part {
  bool is_needed() const { return holds > 0 || kept; }

  // Blocks are made when they get a slot, or are looked for in a lower tier.
  std::vector<std::unique_ptr<Block>> blocks;
  // These count the pages from which a cursor could go on with this part, those of them that
  // are some run's anchor, and the running runs that are about to go on.
  int holds = 0;
  int anchors = 0;
  int pins = 0;
  // If this is set, the part stays cached without a hold, and is written to the lower tiers.
  bool kept = false;
  RoundNote in_round;
};

// A page has the tokens at the `count` positions from index * kPageTokens on. Tokens are only ever
// added at the end, so holders that see a shorter stretch are not disturbed by those that write on.
struct Page {
  // The parent is a full page or a namespace's root. A root has the index -1, and no tokens.
  Page* parent = nullptr;
  Tenant* tenant = nullptr;
  int index = -1;
  int count = 0;
  // The page owns its children. `place` is its own entry among its parent's.
  Siblings children;
  Siblings::iterator place;

  // This reference count keeps the page's tokens. It counts the cursors that end here and the
  // children that are held, so a cursor holds its whole path in constant time.
  int holds = 0;
  // Pins are counted in the same way, for running runs alone. A pinned page is never evicted.
  int pins = 0;
  // User pins are counted in the same way, for Node::pin(). Such pages are evicted last.
  int user_pins = 0;
  // This is true if the page is pinned, and it and all the pages above it are full of KV.
  bool path_ready = false;
  // This counts the cursors that asked for their path to stay cached when they were released,
  // here or on descendants that have gone. A prune frees only pages without keepers or children.
  std::int64_t keepers = 0;

  RoundNote in_round;
  StepNote in_step;
  Block kv{this};

  // These come last, since walks of the tree do not read them.
  std::array<Token, kPageTokens> tokens{};
  // The first has the KV of the layers with a window, and the records of the recurrent layers. The
  // second has the recurrent layers' state after the page's last token.
  Part recent, state;
  // These count the cursors and the anchors that are here. They stay 0 for a model without parts.
  int cursors = 0;
  int anchors = 0;
  // This hash covers the namespace and the tokens above the page. Only drafters may rely on it.
  std::uint64_t hash_before = 0;

  // Calls `visit` with each block of the two parts, and then with the KV block.
  template <class Visit>
  void for_each_block(const Visit& visit) {
    for (const Part* part : {&recent, &state}) {
      for (const auto& block : part->blocks) visit(block.get());
    }
    visit(&kv);
  }

  bool is_root() const { return parent == nullptr; }
  int first_position() const { return index * kPageTokens; }
  std::span<const Token> own_tokens() const { return std::span(tokens).first(count); }
};

inline bool Block::is_held() const { return (part ? part->holds : page->holds) > 0; }
inline bool Block::is_pinned() const { return (part ? part->pins : page->pins) > 0; }

inline int common_prefix(std::span<const Token> a, std::span<const Token> b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

// A page is useless if it has no hold, no block to offer, and no child that has either.
inline bool is_useless(Page* page) {
  if (page->holds > 0 || !page->children.empty()) return false;
  bool has_slot = false;
  page->for_each_block([&](const Block* block) { has_slot = has_slot || block->slot != kNoSlot; });
  return !has_slot;
}

// Says whether the disk and the remote store should get the block without being asked.
inline bool is_worth_storing(const Block& block) {
  return block.computed == kPageTokens && (!block.part || block.part->kept);
}

// A cursor is the end of a path of `length` tokens. `page` has the last of them, or is the root.
struct Cursor {
  Page* page = nullptr;
  int length = 0;
};

}  // namespace reasoning_core
