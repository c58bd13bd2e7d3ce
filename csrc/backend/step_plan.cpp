#include "backend/step_plan.h"

#include <numeric>

#include "base/numeric.h"

namespace reasoning_core {

void StepPlan::build(const Step& source, TaskLimits limits, int layers) {
  step = &source;
  order_rows(layers);
  list_slots();
  link_drafts();
  for_all_.build(source.pages, rows, limits);
  if (output_rows < count_of(rows)) {
    for_outputs_.build(source.pages, std::span(rows).first(output_rows), limits);
  }
}

void StepPlan::order_rows(int layers) {
  rows.clear();
  place.assign(step->rows.size(), -1);
  const auto add = [&](int row) {
    if (place[row] >= 0) return;
    place[row] = count_of(rows);
    rows.push_back(step->rows[row]);
  };
  for (const Sample& sample : step->samples) add(sample.row);
  sampled_rows = count_of(rows);
  for (const Tap& tap : step->taps) {
    if (tap.layer == layers) add(tap.row);
  }
  output_rows = count_of(rows);
  for (int row = 0; row < count_of(step->rows); ++row) add(row);
}

// Lists the slots that each row writes its KV to. first_slot[row] first marks the end of the row's
// range in `slots`. The range is then filled backwards, which leaves first_slot[row] at its start.
void StepPlan::list_slots() {
  first_slot.assign(rows.size() + 1, 0);
  for (int row = 0; row < count_of(rows); ++row) first_slot[row] = rows[row].writes_kv ? 1 : 0;
  for (const Mirror& mirror : step->mirrors) ++first_slot[place[mirror.row]];
  std::partial_sum(first_slot.begin(), first_slot.end(), first_slot.begin());
  slots.resize(first_slot.back());
  for (const Mirror& mirror : step->mirrors) slots[--first_slot[place[mirror.row]]] = mirror.slot;
  for (int row = 0; row < count_of(rows); ++row) {
    if (rows[row].writes_kv) slots[--first_slot[row]] = step->pages[rows[row].page].slot;
  }
}

void StepPlan::link_drafts() {
  drafts.assign(step->samples.size(), {});
  for (int sample = 0; sample < count_of(drafts); ++sample) {
    const int parent = step->samples[sample].parent;
    if (parent == kNoSample) continue;
    drafts[sample].next_sibling = std::exchange(drafts[parent].first_child, sample);
  }
}

}  // namespace reasoning_core
