#pragma once

#include <algorithm>
#include <numeric>
#include <set>
#include <vector>

#include "backend/step.h"
#include "base/numeric.h"

namespace reasoning_core {

// Completes steps that were written without a scheduler, such as those of the start-up check, so
// that they suit a model with parts. Each of the first `pages` slots gets two parts of its own, in
// the slots after them.
class FixedParts {
 public:
  FixedParts(PartSizes sizes, int pages) : sizes_(sizes), pages_(pages) {}

  int slots() const { return pages_ * (1 + sizes_.spare_slots()); }

  // A page's recent part is written, copied and mirrored just as its KV is. Its state is written in
  // the first step in which a child has a row.
  void add_to(Step& step) {
    if (!sizes_.any()) return;
    step.part_slots.resize(slots() - pages_);
    std::iota(step.part_slots.begin(), step.part_slots.end(), pages_);
    step.part_copies.clear();
    step.recent_mirrors.clear();
    for (StepPage& page : step.pages) {
      page.recent = first_of(page.slot);
      page.state = has_state_.contains(page.slot) ? page.recent + sizes_.recent_slots : kNoPart;
      page.recorded = kPageTokens;
      page.writes_state = false;
    }
    for (const PageCopy& copy : step.copies) {
      for (int i = pages_; i < pages_ + sizes_.recent_slots; ++i)
        step.part_copies.push_back({first_of(copy.from) + i, first_of(copy.to) + i, kPageTokens});
    }
    for (const Mirror& mirror : step.mirrors) {
      const auto page = std::ranges::find(step.pages, mirror.slot, &StepPage::slot);
      step.recent_mirrors.push_back({mirror.row, static_cast<int>(page - step.pages.begin())});
      note_write(step, *page, step.rows[mirror.row]);
    }
    for (const Row& row : step.rows) {
      if (row.writes_kv) note_write(step, step.pages[row.page], row);
    }
  }

 private:
  int first_of(Slot slot) const { return slot * sizes_.spare_slots(); }

  void note_write(Step& step, StepPage& page, const Row& row) {
    page.recorded = std::min(page.recorded, row.position % kPageTokens);
    if (page.parent < 0 || sizes_.state_slots == 0) return;
    StepPage& parent = step.pages[page.parent];
    if (!has_state_.insert(parent.slot).second) return;
    parent.state = parent.recent + sizes_.recent_slots;
    parent.writes_state = true;
  }

  PartSizes sizes_;
  int pages_;
  std::set<Slot> has_state_;
};

}  // namespace reasoning_core
