#pragma once

#include <utility>
#include <vector>

#include "backend/attention_plan.h"
#include "backend/step.h"

namespace reasoning_core {

// A step, laid out for a device. The rows whose output is wanted come first: once the last layer
// has written its KV, the others have nothing more to give and are dropped.
struct StepPlan {
  void build(const Step& source, TaskLimits limits);
  const AttentionPlan& attention(int row_count) const {
    return std::cmp_equal(row_count, rows.size()) ? for_all_ : for_outputs_;
  }

  const Step* step = nullptr;
  std::vector<Row> rows;
  int output_rows = 0;
  std::vector<int> place;  // [step->rows]: where each is in `rows`.

 private:
  AttentionPlan for_all_;
  AttentionPlan for_outputs_;
};

}  // namespace reasoning_core
