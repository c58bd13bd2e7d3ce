#include "backend/step_plan.h"

#include "base/numeric.h"

namespace reasoning_core {

void StepPlan::build(const Step& source, TaskLimits limits) {
  step = &source;
  rows.clear();
  place.assign(source.rows.size(), -1);
  const auto add = [&](int row) {
    if (place[row] >= 0) return;
    place[row] = count_of(rows);
    rows.push_back(source.rows[row]);
  };
  for (const Sample& sample : source.samples) add(sample.row);
  for (const Tap& tap : source.taps) add(tap.row);
  output_rows = count_of(rows);
  for (int row = 0; row < count_of(source.rows); ++row) add(row);

  for_all_.build(source.pages, rows, limits);
  if (output_rows < count_of(rows)) {
    for_outputs_.build(source.pages, std::span(rows).first(output_rows), limits);
  }
}

}  // namespace reasoning_core
