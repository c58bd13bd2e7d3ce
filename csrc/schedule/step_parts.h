#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "backend/step.h"
#include "cache/radix_tree.h"
#include "schedule/scheduled_run.h"

namespace reasoning_core {

// A run leaves a checkpoint every so many pages, which bounds what a backtrack has to replay.
constexpr int kPagesBetweenCheckpoints = 128;

// StepBuilder's helper for a model with parts. It gives slots to the parts that a step writes, and
// lists those that it reads.
//
// Within a step, a backend carries a recurrent state from page to page by itself. So only the page
// on which a run's rows end gets slots for its records and for the state before it, and so does a
// checkpoint on the way. A window's KV needs slots on every page.
class StepParts {
 public:
  StepParts(RadixTree& tree, Step& step)
      : tree_(&tree), checkpoints_(&tree.checkpoints()), step_(&step) {}

  void begin(std::uint64_t step_number);

  // Returns how many of the page's first `positions` its recent part has, or can copy from a
  // sibling's. Here and below, `resumes` says that the run's rows start from this page's
  // checkpoint.
  int first_unrecorded(const Page* page, int positions, bool resumes) const;
  // Returns whether the run's rows could end on this page, if it took `other_slots` too.
  bool has_room_for(const Page* page, bool resumes, int other_slots) const;

  // A run calls enter() for each page whose parts it needs, which must be in Step::pages. It then
  // calls note_rows() if it has rows there, up to the offset `end`. After its last page, it calls
  // end_rows().
  void enter(Page* page, int positions, bool resumes);
  void note_rows(const ScheduledRun& run, Page* page, int end);
  void end_rows(ScheduledRun& run);

  // Lists the page's checkpoint and its recent part, as far as they exist.
  void list_around(Page* page);
  // Moves the anchors to where the rows ended, and frees the parts that are then left behind.
  void finish();

 private:
  StepPage& entry_of(const Page* page) const { return step_->pages[page->in_step.index]; }
  bool is_listed(const Page* page) const {
    return page->in_step.number == number_ && entry_of(page).recent != kNoPart;
  }
  bool has_recent(const Page* page) const;
  bool lacks_state_before(const Page* page) const;
  // Says whether the page gets its recent part as soon as it is entered.
  bool records_at_once(bool resumes) const {
    return resumes || checkpoints_->sizes().window_pages > 0;
  }
  int slots_to_end_on(const Page* page) const;
  RadixTree::Donor find_donor(const Page* page, int positions) const;
  // Adds the part's slots to the step, unless they are there already.
  void list(const Page* page, const Part& part);
  void place_recent(Page* page, RadixTree::Donor donor);
  void place_state_before(Page* page);

  RadixTree* tree_;
  Checkpoints* checkpoints_;
  Step* step_;
  std::uint64_t number_ = 0;
  // The current run's last row so far is on this page, before this offset.
  Page* last_page_ = nullptr;
  int last_end_ = 0;
  std::vector<std::pair<ScheduledRun*, Page*>> new_anchors_;
  std::vector<Page*> entered_;
};

}  // namespace reasoning_core
