// A block is what a page keeps in a slot of the pool. The radix tree deals in pages, which are
// tokens. The pool and the tiers deal in blocks, which they place, evict and move.
#pragma once

#include <cstdint>
#include <limits>

#include "base/digest.h"

namespace reasoning_core {

// A slot is a block's place in the pool. The cache never sees the bytes that are stored there.
using Slot = std::int32_t;
constexpr Slot kNoSlot = -1;

// A record is a block's place in the disk cache.
constexpr int kNoRecord = -1;

// What is known about whether the remote store has a block.
enum class RemoteCopy : std::uint8_t { kUnknown, kThere, kAbsent };
constexpr double kNeverOffered = -std::numeric_limits<double>::infinity();

class BlockList;
struct Block;
struct Page;
struct Part;
struct Transfer;

// A block's membership of one intrusive list. `list` is null while the block is in no such list.
struct BlockLink {
  BlockList* list = nullptr;
  Block* older = nullptr;
  Block* newer = nullptr;
};

struct Block {
  explicit Block(Page* owner, Part* of = nullptr, int index = 0)
      : page(owner), part(of), index_in_part(index) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  // These say whether a cursor holds the block, and whether a running run needs it.
  bool is_held() const;
  bool is_pinned() const;

  Page* const page;
  // This is null if the block is the page's KV.
  Part* const part;
  const int index_in_part;
  Slot slot = kNoSlot;
  // The slot has the KV of this many positions, or will have when the step in flight ends.
  int computed = 0;
  // This is the most that `computed` has been. It outlives eviction, to count recomputation.
  int ever_computed = 0;
  // This is set while the page is held and the block's only copy is on disk.
  int record = kNoRecord;
  // This is the transfer that is moving the block, if there is one.
  Transfer* transfer = nullptr;
  // A block with a slot is listed, in the order of use, among those of its EvictionClass.
  BlockLink by_use;

  // The fields below serve the disk and the remote store. Walks of the tree do not read them.

  // A full block waits in these lists to be written to disk and to the remote store.
  BlockLink unsaved, unpublished;
  // This is the time at which the remote store last had the block, or refused it.
  double offered = kNeverOffered;
  RemoteCopy remote = RemoteCopy::kUnknown;
  std::uint8_t failed_saves = 0;
  // This is set once a search of the disk has failed, so that the search is not repeated.
  bool not_on_disk = false;
  // The key names a full block on disk and in the remote store. PageKeys computes it on demand.
  bool has_key = false;
  Digest key{};
};

}  // namespace reasoning_core
