#pragma once

#include <span>
#include <utility>
#include <vector>

#include "backend/attention_plan.h"
#include "backend/page_layout.h"
#include "backend/recurrence_plan.h"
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

  // Lists of slots, one for each of `rows`.
  struct SlotLists {
    std::span<const Slot> of(int row) const {
      return std::span(slots).subspan(first[row], first[row + 1] - first[row]);
    }

    // This has the index in `slots` of each row's first slot, and then the number of slots.
    std::vector<int> first;
    std::vector<Slot> slots;
  };

  // The default is for layers that all have full attention.
  StepPlan() = default;
  explicit StepPlan(const PageLayout& layout) : views_(layout.views()), parts_(layout.parts()) {}

  void build(const Step& source, int task_rows, int layers);

  int views() const { return static_cast<int>(views_.size()); }
  // `row_count` is either the number of all rows or that of the output rows.
  const AttentionPlan& attention(int view, int row_count) const {
    return (std::cmp_equal(row_count, rows.size()) ? for_all_ : for_outputs_)[view];
  }
  // Returns where the rows write the KV of a layer with this share.
  const SlotLists& writes_to(const PageLayout::Share& share) const {
    return share.recent_slot == PageLayout::kInKv ? kv_writes : recent_writes;
  }

  const Step* step = nullptr;
  std::vector<Row> rows;
  // The rows start with those that are sampled. The output rows are those, and then the rows whose
  // last hidden state is tapped.
  int sampled_rows = 0;
  int output_rows = 0;
  // This is true if any sample asks which experts its row chose.
  bool reports_experts = false;
  // This has the index in `rows` of each of the step's rows.
  std::vector<int> place;
  // The second has entries of Step::part_slots in place of slots.
  SlotLists kv_writes, recent_writes;
  RecurrencePlan recurrence;
  std::vector<Drafts> drafts;  // [step->samples]

 private:
  void order_rows(int layers);
  void list_writes();
  void link_drafts();

  std::vector<AttentionView> views_{1};
  PartSizes parts_;
  std::vector<AttentionPlan> for_all_, for_outputs_;  // [view]
};

}  // namespace reasoning_core
