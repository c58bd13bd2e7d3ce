// A transfer is one piece of work for the Mover, usually the copy of one block between two tiers.
// The tiers create transfers between steps, and the Mover's threads carry them out.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cache/page.h"

namespace reasoning_core {

// A route is a kind of transfer. The Mover has a queue for each route.
enum class Route : std::uint8_t {
  kToDevice,
  kToHost,
  kFromDisk,
  kToDisk,
  kFromRemote,
  kToRemote,
  // A look-up moves no block. It asks the remote store whether it has a key.
  kLookUp,
  // A greeting moves no block. It checks that the remote store answers at all.
  kGreet,
};
constexpr int kRoutes = 8;
constexpr bool is_remote(Route route) { return route >= Route::kFromRemote; }

// The disk index's description of one record, which is the place of one block on disk.
struct DiskEntry {
  Digest key{};
  // The checksum covers the block's bytes, and is seeded by the key.
  std::uint64_t checksum = 0;
  // This is DiskIndex's use counter at the record's last use, and not a time.
  std::uint64_t last_use = 0;
  // The record has the KV of this many positions. It is 0 for an empty or damaged record.
  int positions = 0;
};

// The slots that a transfer names are used for nothing else until it ends.
struct Transfer {
  Route route;
  // This becomes null if the block loses its slot during the transfer. Only the engine's side may
  // read it, and never the Mover's threads.
  Block* block = nullptr;
  Slot from = kNoSlot;
  Slot to = kNoSlot;
  // The page was already pinned when the move began. A move to the host is then intended, and is
  // not abandoned because of the pin.
  bool while_pinned = false;
  // This is the record that a disk transfer reads or writes.
  int record = kNoRecord;
  // A remote transfer uses only the entry's key.
  DiskEntry entry{};
  // For a look-up, this says whether the store has the key.
  bool succeeded = false;

  // The remaining fields are results of remote transfers alone. This one says that the store
  // returned a value with the wrong checksum.
  bool damaged = false;
  // The block was really uploaded, because the store did not have it before.
  bool sent = false;
  // This is the transfer's share of the time for which its route was busy.
  double seconds = 0;
  // If the store could not be reached, this says why.
  std::optional<std::string> failure{};
};

// A full block never changes, so a step may read it while it is being copied to a lower tier.
inline bool is_readable_in_transfer(const Block& block) {
  const Route route = block.transfer->route;
  return block.computed == kPageTokens &&
         (route == Route::kToHost || route == Route::kToDisk || route == Route::kToRemote);
}

}  // namespace reasoning_core
