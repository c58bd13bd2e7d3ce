#pragma once

#include <cstdint>
#include <limits>
#include <utility>

#include "cache/page.h"

namespace reasoning_core {

constexpr int kNoOutput = std::numeric_limits<int>::max();

// All that the scheduler knows of a run. It needs the KV of its whole path, and the model's output
// at each position from next_output on. Prefill, decoding and scoring differ only in that number.
struct Sequence {
  Cursor cursor;
  int next_output = kNoOutput;

  // The scheduler's own.
  std::pair<std::int64_t, std::uint64_t> rank;  // Lower goes first.
  bool running = false;                         // Its path is pinned.
  int rows_written = 0;
};

}  // namespace reasoning_core
