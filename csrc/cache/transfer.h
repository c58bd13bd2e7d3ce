#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cache/page.h"

namespace reasoning_core {

enum class Route : std::uint8_t {
  kToDevice,
  kToHost,
  kFromDisk,
  kToDisk,
  kFromRemote,
  kToRemote,
  kLookUp,  // These two move no page. They ask a remote store whether it has a key,
  kGreet,   // and whether it is there at all.
};
constexpr int kRoutes = 8;
constexpr bool is_remote(Route route) { return route >= Route::kFromRemote; }

// A page's place on disk.
struct DiskEntry {
  Digest key{};
  std::uint64_t checksum = 0;  // Of the page's bytes, seeded by the key.
  std::uint64_t last_use = 0;
  int positions = 0;
};

// One page on its way between tiers. No slot that it names is used for anything else until it ends.
struct Transfer {
  Route route;
  // Null if the page gave up its slot meanwhile. Only the engine's side may look at it.
  Block* block = nullptr;
  Slot from = kNoSlot;
  Slot to = kNoSlot;
  bool while_pinned = false;  // It goes to the host though it is in use.
  int record = kNoRecord;
  DiskEntry entry{};
  bool succeeded = false;

  // What a remote store made of it.
  bool damaged = false;
  bool sent = false;                     // It did not have the page before.
  double seconds = 0;                    // Its share of the time that its route was busy.
  std::optional<std::string> failure{};  // Why it could not be reached.
};

}  // namespace reasoning_core
