#pragma once

#include <span>
#include <utility>
#include <vector>

#include "backend/attention_plan.h"
#include "backend/step.h"

namespace reasoning_core {

// A plan is a step laid out for a device. It is made once, and serves every layer.
//
// The rows whose output is wanted come first: once the last layer
// has written its KV, the others have nothing more to give and are dropped.
struct StepPlan {
  // These links give a sample's place in its draft tree.
  struct Drafts {
    int first_child = kNoSample;
    int next_sibling = kNoSample;
  };

  void build(const Step& source, TaskLimits limits, int layers);
  // `row_count` is either the number of all rows or that of the output rows.
  const AttentionPlan& attention(int row_count) const {
    return std::cmp_equal(row_count, rows.size()) ? for_all_ : for_outputs_;
  }
  // Returns the slots that the KV of one of `rows` goes to.
  std::span<const Slot> slots_of(int row) const {
    return std::span(slots).subspan(first_slot[row], first_slot[row + 1] - first_slot[row]);
  }

  const Step* step = nullptr;
  std::vector<Row> rows;
  // The rows start with those that are sampled. The output rows are those, and then the rows whose
  // last hidden state is tapped.
  int sampled_rows = 0;
  int output_rows = 0;
  // This has the index in `rows` of each of the step's rows.
  std::vector<int> place;
  // This has the index in `slots` of each row's first slot, and then the number of slots.
  std::vector<int> first_slot;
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
