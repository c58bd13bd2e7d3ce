#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <set>
#include <span>

#include "base/digest.h"
#include "reasoning_core/options.h"

namespace reasoning_core {

constexpr int kPageTokens = 32;

// A page's place in the pool. The cache never sees the bytes there.
using Slot = std::int32_t;
constexpr Slot kNoSlot = -1;

constexpr int pages_for(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

constexpr int kNoRecord = -1;  // A record is a page's place on disk.

enum class RemoteCopy : std::uint8_t { kUnknown, kThere, kAbsent };
constexpr double kNeverOffered = -std::numeric_limits<double>::infinity();

class PageList;
struct Page;
struct Transfer;

// The pages of one namespace, under all its salts. It lasts as long as any of them does.
struct Tenant {
  int roots = 0;
  int pinned = 0;
};

struct PageLink {
  PageList* list = nullptr;
  Page* older = nullptr;
  Page* newer = nullptr;
};

struct ByTokens {
  using is_transparent = void;
  bool operator()(const Page* a, const Page* b) const;
  bool operator()(const Page* page, std::span<const Token> tokens) const;
};
// No page's tokens are a prefix of a sibling's, so adding tokens to one never changes the order.
using Siblings = std::set<Page*, ByTokens>;

// A node of the radix tree: the tokens at positions [index * kPageTokens, + count), and perhaps a
// slot with their KV. Tokens are only ever added at the end, so holders that see a shorter
// stretch of the page are not disturbed by those that write on.
struct Page {
  Page* parent = nullptr;  // Full, or a namespace's root, which has index -1 and no tokens.
  Tenant* tenant = nullptr;
  int index = -1;
  int count = 0;
  Siblings children;         // Owned.
  Siblings::iterator place;  // In parent->children.

  // Cursors that end here, plus children that are held. So a cursor holds its whole path in O(1).
  int holds = 0;
  // The same, for the cursors of running runs alone. A pinned page is never evicted.
  int pins = 0;
  // The same, for nodes that the user wants kept close. Their pages are evicted last.
  int favours = 0;
  // Cursors that were let go here, or below on pages that have gone, and asked for their path to
  // stay cached. A prune frees only pages that have neither these nor children.
  std::int64_t keepers = 0;

  Slot slot = kNoSlot;
  int computed = 0;       // Positions whose KV is in the slot, or is written by the step in flight.
  int ever_computed = 0;  // Outlives eviction, to count recomputation.
  bool path_ready = false;  // It is pinned, and it and all above it are full of KV.

  PageLink by_use;  // Among the pages with the same claim, if it has a slot.
  Transfer* transfer = nullptr;
  int record = kNoRecord;  // Set while it is held and its only copy is on disk.

  // Scratch for the tiers, valid while `round` is that round's number.
  bool usable = false;
  std::uint64_t round = 0;

  // Scratch for building a step, valid while `step` is that step's number.
  std::uint64_t step = 0;
  int step_index = 0;
  int computed_before_step = 0;

  // Last, since walks of the tree do not read them.
  std::array<Token, kPageTokens> tokens{};
  std::uint64_t hash_before = 0;  // Of the namespace and the tokens above, for drafters alone.
  PageLink unsaved, unpublished;
  double offered = kNeverOffered;  // When the remote store last had its KV, or refused it.
  RemoteCopy remote = RemoteCopy::kUnknown;
  std::uint8_t failed_saves = 0;
  bool not_on_disk = false;  // It was looked for.
  bool has_key = false;
  Digest key{};  // Of a full page.

  bool is_root() const { return parent == nullptr; }
  int first_position() const { return index * kPageTokens; }
  std::span<const Token> own_tokens() const { return std::span(tokens).first(count); }
};

// The end of a path of `length` tokens. `page` has the last of them, or is the root.
struct Cursor {
  Page* page = nullptr;
  int length = 0;
};

}  // namespace reasoning_core
