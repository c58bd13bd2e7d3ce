#pragma once

#include <span>
#include <utility>
#include <vector>

#include "backend/attention_plan.h"
#include "backend/step.h"

namespace reasoning_core {

// A step, laid out for a device. The rows whose output is wanted come first: once the last layer
// has written its KV, the others have nothing more to give and are dropped.
struct StepPlan {
  // Where a sample stands in its draft tree.
  struct Drafts {
    int first_child = kNoSample;
    int next_sibling = kNoSample;
  };

  void build(const Step& source, TaskLimits limits, int layers);
  const AttentionPlan& attention(int row_count) const {
    return std::cmp_equal(row_count, rows.size()) ? for_all_ : for_outputs_;
  }
  // Where the KV of one of `rows` goes.
  std::span<const Slot> slots_of(int row) const {
    return std::span(slots).subspan(first_slot[row], first_slot[row + 1] - first_slot[row]);
  }

  const Step* step = nullptr;
  std::vector<Row> rows;
  int sampled_rows = 0;  // The first of the output rows.
  int output_rows = 0;
  std::vector<int> place;       // [step->rows]: where each is in `rows`.
  std::vector<int> first_slot;  // [rows + 1], in `slots`.
  std::vector<Slot> slots;
  std::vector<Drafts> drafts;  // [step->samples]

 private:
  void order_rows(int layers);
  void list_slots();
  void link_drafts();

  AttentionPlan for_all_;
  AttentionPlan for_outputs_;
};

}  // namespace reasoning_core
