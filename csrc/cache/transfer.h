#pragma once

#include <cstdint>

#include "cache/page.h"

namespace reasoning_core {

enum class Route : std::uint8_t { kToDevice, kToHost, kFromDisk, kToDisk };
constexpr int kRoutes = 4;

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
  Page* page;
  Slot from = kNoSlot;
  Slot to = kNoSlot;
  bool while_pinned = false;  // It goes to the host though it is in use.
  int record = kNoRecord;
  DiskEntry entry{};
  bool succeeded = false;
};

}  // namespace reasoning_core
