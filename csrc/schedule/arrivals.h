#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <utility>

#include "schedule/sequence.h"

namespace reasoning_core {

constexpr std::int64_t kStepsInPriorityLevel = 1024;

// Sequences that have never run, in a line for each tenant and priority.
//
// A line ages from when it was last served, and not from when its sequences came. So it cannot
// starve, and a long backlog gives it no claim on the other lines' turns.
class Arrivals {
 public:
  int size() const { return size_; }
  void add(Sequence* sequence, std::int64_t step);
  void remove(Sequence* sequence, std::int64_t step);

  // The head whose turn it is, with its rank set, or null. A tenant that has all of the `running`
  // sequences goes almost a level of priority behind one that has none.
  Sequence* next(const std::map<Tenant, int>& running_by_tenant, int running) const;

 private:
  struct Line {
    std::list<Sequence*> sequences;
    std::int64_t since;
  };

  std::map<std::pair<Tenant, int>, Line> lines_;
  int size_ = 0;
};

}  // namespace reasoning_core
