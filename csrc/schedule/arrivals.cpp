#include "schedule/arrivals.h"

namespace reasoning_core {

void Arrivals::add(Sequence* sequence, std::int64_t step) {
  Line& line = lines_.try_emplace(sequence->priority, Line{{}, step}).first->second;
  sequence->place_in_line = line.sequences.insert(line.sequences.end(), sequence);
}

void Arrivals::remove(Sequence* sequence, std::int64_t step) {
  const auto found = lines_.find(sequence->priority);
  Line& line = found->second;
  if (sequence->started) line.since = step;
  line.sequences.erase(sequence->place_in_line);
  if (line.sequences.empty()) lines_.erase(found);
}

Sequence* Arrivals::next() const {
  Sequence* best = nullptr;
  for (const auto& [priority, line] : lines_) {
    Sequence* head = line.sequences.front();
    head->rank.first = line.since - priority * kStepsInPriorityLevel;
    if (!best || head->rank < best->rank) best = head;
  }
  return best;
}

}  // namespace reasoning_core
