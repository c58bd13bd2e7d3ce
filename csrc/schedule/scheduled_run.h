#pragma once

#include <cstdint>
#include <limits>
#include <list>
#include <set>
#include <utility>

#include "cache/page.h"

namespace reasoning_core {

// A run whose next_output has this value needs only KV, and none of the model's outputs.
constexpr int kNoOutput = std::numeric_limits<int>::max();

// A rank orders the runs of one namespace, and the lower rank goes first. The first number combines
// waiting time and priority (see Arrivals). The second is the run's number in the order of arrival.
using Rank = std::pair<std::int64_t, std::uint64_t>;

struct ScheduledRun;
struct ByRank {
  bool operator()(const ScheduledRun* a, const ScheduledRun* b) const;
};
using RankedRuns = std::set<ScheduledRun*, ByRank>;

// All that the scheduler knows of a run. The engine's and the simulator's runs derive from it.
//
// A run needs the KV of its whole path, and the model's output at each position from next_output
// on. Prefill, decoding and scoring differ only in that number.
struct ScheduledRun {
  // The run's owner holds this cursor, and advances it as the run gains tokens.
  Cursor cursor;
  int next_output = kNoOutput;
  // The run may grow by at most this many tokens in all.
  int most_tokens = 0;
  // A higher priority goes first, within the run's namespace.
  int priority = 0;
  // When the run first produces output, the engine reads this many tokens of its path with the
  // mutex held. The scheduler limits that work in each step.
  int setup_tokens = 0;
  // The path starts with a prompt of this many tokens, which later requests are likely to share.
  int prompt_length = 0;
  // While this is set, the run keeps its place in the batch and its pages, but gets no rows.
  bool sits_out = false;

  // Only the scheduler writes the fields from here on.
  Rank rank;
  std::list<ScheduledRun*>::iterator place_in_line;
  // This is the path's length when the run was added, or -1 before then.
  int first_length = -1;
  // A run that has started and is not running is suspended.
  bool started = false;
  // The run's path is pinned while this is true.
  bool running = false;
  // In a model with parts, a run has an anchor while it is in the scheduler; see
  // RadixTree::move_anchor().
  Page* anchor = nullptr;
  // This counts the rows that were added for this run, and wrote KV or were replayed.
  int rows_written = 0;

  int produced() const { return cursor.length - first_length; }
};

inline bool ByRank::operator()(const ScheduledRun* a, const ScheduledRun* b) const {
  return a->rank < b->rank;
}

}  // namespace reasoning_core
