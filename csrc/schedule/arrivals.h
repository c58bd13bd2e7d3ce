#pragma once

#include <cstdint>
#include <list>
#include <map>

#include "schedule/scheduled_run.h"

namespace reasoning_core {

constexpr std::int64_t kStepsInPriorityLevel = 1024;

// One namespace's runs that have never run, in a line for each priority.
//
// A line ages from when it was last served, and not from when its runs came. So it cannot
// starve, and a long backlog gives it no claim on the other lines' turns.
class Arrivals {
 public:
  bool empty() const { return lines_.empty(); }
  void add(ScheduledRun* run, std::int64_t step);
  void remove(ScheduledRun* run, std::int64_t step);

  // The head whose turn it is, with its rank set, or null.
  ScheduledRun* next() const;

 private:
  struct Line {
    std::list<ScheduledRun*> runs;
    std::int64_t since;
  };

  std::map<int, Line> lines_;
};

}  // namespace reasoning_core
