#pragma once

#include <cstdint>
#include <limits>
#include <list>
#include <set>
#include <utility>

#include "cache/page.h"

namespace reasoning_core {

constexpr int kNoOutput = std::numeric_limits<int>::max();

using Tenant = const void*;  // Those who share fairly. It is only compared.
using Rank =
    std::pair<std::int64_t, std::uint64_t>;  // Lower goes first. The second is its arrival.

struct Sequence;
struct ByRank {
  bool operator()(const Sequence* a, const Sequence* b) const;
};
using Ranked = std::set<Sequence*, ByRank>;

// All that the scheduler knows of a run. It needs the KV of its whole path, and the model's output
// at each position from next_output on. Prefill, decoding and scoring differ only in that number.
struct Sequence {
  Cursor cursor;
  int next_output = kNoOutput;
  int most_tokens = 0;  // That it may grow by.
  int priority = 0;
  Tenant tenant = nullptr;

  // The scheduler's own.
  Rank rank;
  std::list<Sequence*>::iterator place_in_line;
  Ranked::iterator place_among_running;
  int first_length = -1;  // Until it is added.
  bool started = false;
  bool running = false;  // Its path is pinned.
  int rows_written = 0;

  int produced() const { return cursor.length - first_length; }
};

inline bool ByRank::operator()(const Sequence* a, const Sequence* b) const {
  return a->rank < b->rank;
}

}  // namespace reasoning_core
