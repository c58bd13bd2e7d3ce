#include "schedule/arrivals.h"

namespace reasoning_core {

void Arrivals::add(Sequence* sequence, std::int64_t step) {
  Line& line =
      lines_.try_emplace({sequence->tenant, sequence->priority}, Line{{}, step}).first->second;
  sequence->place_in_line = line.sequences.insert(line.sequences.end(), sequence);
  ++size_;
}

void Arrivals::remove(Sequence* sequence, std::int64_t step) {
  const auto found = lines_.find({sequence->tenant, sequence->priority});
  Line& line = found->second;
  if (sequence->started) line.since = step;
  line.sequences.erase(sequence->place_in_line);
  if (line.sequences.empty()) lines_.erase(found);
  --size_;
}

Sequence* Arrivals::next(const std::map<Tenant, int>& running_by_tenant, int running) const {
  Sequence* best = nullptr;
  Rank best_turn;
  for (const auto& [key, line] : lines_) {
    Sequence* head = line.sequences.front();
    head->rank.first = line.since - head->priority * kStepsInPriorityLevel;
    const auto own = running_by_tenant.find(head->tenant);
    Rank turn = head->rank;
    if (own != running_by_tenant.end())
      turn.first += kStepsInPriorityLevel * own->second / (running + 1);
    if (best && best_turn < turn) continue;
    best = head;
    best_turn = turn;
  }
  return best;
}

}  // namespace reasoning_core
