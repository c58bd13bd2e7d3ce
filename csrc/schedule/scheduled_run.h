#pragma once

#include <cstdint>
#include <limits>
#include <list>
#include <set>
#include <utility>

#include "cache/page.h"

namespace reasoning_core {

constexpr int kNoOutput = std::numeric_limits<int>::max();

// Lower goes first, among the runs of one namespace. The second is its place in the arrivals.
using Rank = std::pair<std::int64_t, std::uint64_t>;

struct ScheduledRun;
struct ByRank {
  bool operator()(const ScheduledRun* a, const ScheduledRun* b) const;
};
using Ranked = std::set<ScheduledRun*, ByRank>;

// All that the scheduler knows of a run. It needs the KV of its whole path, and the model's output
// at each position from next_output on. Prefill, decoding and scoring differ only in that number.
struct ScheduledRun {
  Cursor cursor;
  int next_output = kNoOutput;
  int most_tokens = 0;  // That it may grow by.
  int priority = 0;
  // The engine reads so many tokens of its path, with the mutex held, when it first gives output.
  int setup_tokens = 0;
  bool sits_out = false;  // It keeps its place and its pages, but gets no row for now.

  // The scheduler's own.
  Rank rank;
  std::list<ScheduledRun*>::iterator place_in_line;
  int first_length = -1;  // Until it is added.
  bool started = false;
  bool running = false;  // Its path is pinned.
  int rows_written = 0;

  int produced() const { return cursor.length - first_length; }
};

inline bool ByRank::operator()(const ScheduledRun* a, const ScheduledRun* b) const {
  return a->rank < b->rank;
}

}  // namespace reasoning_core
