// A page is a node of the radix tree, and holds the tokens at 32 consecutive positions of a path.
// What the model computed for those tokens is in the page's block.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <span>

#include "cache/block.h"
#include "reasoning_core/token.h"

namespace reasoning_core {

constexpr int kPageTokens = 32;

constexpr int pages_for(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

// A tenant counts the pages of one namespace, under all its salts. It lasts as long as they do.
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
  // This hash covers the namespace and the tokens above the page. Only drafters may rely on it.
  std::uint64_t hash_before = 0;

  bool is_root() const { return parent == nullptr; }
  int first_position() const { return index * kPageTokens; }
  std::span<const Token> own_tokens() const { return std::span(tokens).first(count); }
};

// A cursor is the end of a path of `length` tokens. `page` has the last of them, or is the root.
struct Cursor {
  Page* page = nullptr;
  int length = 0;
};

}  // namespace reasoning_core
