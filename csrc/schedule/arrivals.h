#pragma once

#include <cstdint>
#include <list>
#include <map>

#include "schedule/scheduled_run.h"

namespace reasoning_core {

// One level of priority is worth as much as this many steps of waiting.
constexpr std::int64_t kStepsInPriorityLevel = 1024;

// The runs of one namespace that have not started yet. They wait in one first-in, first-out line
// for each priority, and RunQueue asks which of them starts next.
//
// A line ages from the step at which it last started a run, and not from the arrival of its runs.
// Ageing keeps a line of low priority from starving, and a long backlog does not let a line take
// the other lines' turns.
class Arrivals {
 public:
  bool empty() const { return lines_.empty(); }
  void add(ScheduledRun* run, std::int64_t step);
  // If the run is leaving because it has `started`, its line's age is reset.
  void remove(ScheduledRun* run, std::int64_t step);

  // Updates the rank of the run at the head of each line, and returns the best ranked of those
  // runs. Returns null if no run waits.
  ScheduledRun* next() const;

 private:
  struct Line {
    std::list<ScheduledRun*> runs;
    // This is the step at which the line was created or last started a run.
    std::int64_t since;
  };

  // The key is the priority. No line is empty.
  std::map<int, Line> lines_;
};

}  // namespace reasoning_core
