#include "backend/step_plan.h"

#include <algorithm>
#include <numeric>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

// `for_each_write` calls its argument with a row and a slot, for each write. first[row] first marks
// the end of the row's range, which is then filled backwards.
template <class ForEachWrite>
void fill_lists(StepPlan::SlotLists& lists, std::size_t rows, const ForEachWrite& for_each_write) {
  lists.first.assign(rows + 1, 0);
  for_each_write([&](int row, Slot /*slot*/) { ++lists.first[row]; });
  std::partial_sum(lists.first.begin(), lists.first.end(), lists.first.begin());
  lists.slots.resize(lists.first.back());
  for_each_write([&](int row, Slot slot) { lists.slots[--lists.first[row]] = slot; });
}

}  // namespace

void StepPlan::build(const Step& source, int task_rows, int layers) {
  step = &source;
  reports_experts = std::ranges::any_of(source.samples, &Sample::routed_experts);
  order_rows(layers);
  list_writes();
  link_drafts();
  for_all_.resize(views_.size());
  for_outputs_.resize(views_.size());
  for (int view = 0; view < views(); ++view) {
    for_all_[view].build(source.pages, rows, task_rows, views_[view]);
    if (output_rows < count_of(rows))
      for_outputs_[view].build(source.pages, std::span(rows).first(output_rows), task_rows,
                               views_[view]);
  }
  if (parts_.state_slots > 0) recurrence.build(source, place);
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

void StepPlan::list_writes() {
  fill_lists(kv_writes, rows.size(), [&](const auto& write) {
    for (const Mirror& mirror : step->mirrors) write(place[mirror.row], mirror.slot);
    for (int row = 0; row < count_of(rows); ++row) {
      if (rows[row].writes_kv) write(row, step->pages[rows[row].page].slot);
    }
  });
  if (parts_.window_pages == 0) return;
  fill_lists(recent_writes, rows.size(), [&](const auto& write) {
    for (const RecentMirror& mirror : step->recent_mirrors)
      write(place[mirror.row], step->pages[mirror.page].recent);
    for (int row = 0; row < count_of(rows); ++row) {
      const StepPage& page = step->pages[rows[row].page];
      if (rows[row].position % kPageTokens >= page.recorded) write(row, page.recent);
    }
  });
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
