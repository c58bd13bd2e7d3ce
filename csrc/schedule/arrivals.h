#pragma once

#include <cstdint>
#include <list>
#include <map>

#include "schedule/sequence.h"

namespace reasoning_core {

constexpr std::int64_t kStepsInPriorityLevel = 1024;

// One namespace's sequences that have never run, in a line for each priority.
//
// A line ages from when it was last served, and not from when its sequences came. So it cannot
// starve, and a long backlog gives it no claim on the other lines' turns.
class Arrivals {
 public:
  bool empty() const { return lines_.empty(); }
  void add(Sequence* sequence, std::int64_t step);
  void remove(Sequence* sequence, std::int64_t step);

  // The head whose turn it is, with its rank set, or null.
  Sequence* next() const;

 private:
  struct Line {
    std::list<Sequence*> sequences;
    std::int64_t since;
  };

  std::map<int, Line> lines_;
};

}  // namespace reasoning_core
