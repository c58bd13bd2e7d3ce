#include "schedule/arrivals.h"

namespace reasoning_core {

void Arrivals::add(ScheduledRun* run, std::int64_t step) {
  Line& line = lines_.try_emplace(run->priority, Line{{}, step}).first->second;
  run->place_in_line = line.runs.insert(line.runs.end(), run);
}

void Arrivals::remove(ScheduledRun* run, std::int64_t step) {
  const auto found = lines_.find(run->priority);
  Line& line = found->second;
  if (run->started) line.since = step;
  line.runs.erase(run->place_in_line);
  if (line.runs.empty()) lines_.erase(found);
}

ScheduledRun* Arrivals::next() const {
  ScheduledRun* best = nullptr;
  for (const auto& [priority, line] : lines_) {
    ScheduledRun* head = line.runs.front();
    head->rank.first = line.since - priority * kStepsInPriorityLevel;
    if (!best || head->rank < best->rank) best = head;
  }
  return best;
}

}  // namespace reasoning_core
