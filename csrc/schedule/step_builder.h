#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "backend/step.h"
#include "cache/radix_tree.h"
#include "schedule/scheduled_run.h"
#include "schedule/step_parts.h"

namespace reasoning_core {

// Says that a run's next output comes from this row of the step.
struct OutputRow {
  ScheduledRun* run;
  int row;
};

// Totals over all the steps so far, for Stats.
struct WorkCounts {
  std::int64_t tokens_computed = 0;
  std::int64_t tokens_recomputed = 0;
  std::int64_t tokens_replayed = 0;
  std::int64_t pages_copied = 0;
};

// Adds to a step the rows, pages and copies that runs need, and gives slots to their new pages. The
// Scheduler uses one for the target model, and a DraftModel uses one for its own cache.
//
// A position counts as computed as soon as it has a row. So a later run on the same page finds the
// position done, and shares that row if it needs the output.
//
// In a model with parts, a run's rows start at a checkpoint. Those on positions that have their KV
// already are "replayed", and write only to the parts.
class StepBuilder {
 public:
  // `lists_ancestors` has the meaning of SchedulerSettings::lists_whole_paths.
  StepBuilder(RadixTree& tree, bool lists_ancestors)
      : tree_(&tree), lists_ancestors_(lists_ancestors), parts_(tree, step_) {}

  // Starts a new, empty step.
  void begin();
  // Call this once the step has all its rows. It moves the anchors of the runs that got some, which
  // frees slots that the step still reads. So nothing may take a slot until the step has run.
  void finish() { parts_.finish(); }
  // Returns the first page of the path that lacks KV or has a wanted output, or else the last page.
  Page* first_page_with_work(const ScheduledRun& run);
  // Estimates how many rows the run needs. The estimate is never too high for a decoding run.
  int rows_needed(const ScheduledRun& run);
  // Adds the run's rows in the order of their positions, and subtracts them from `budget`. The
  // run's path and anchor must be pinned. Returns true if the run needs no more rows.
  bool add(ScheduledRun& run, int& budget);

  Step& step() { return step_; }
  const std::vector<OutputRow>& outputs() const { return outputs_; }
  const WorkCounts& counts() const { return counts_; }
  // Returns, for each row that add() made, the path that ends with that row's token. The cursors
  // are not held, so they are valid only until the tree changes.
  const std::vector<Cursor>& row_paths() const { return row_paths_; }

  // The functions below serve callers that add rows of their own, such as TentativeRows. This
  // one returns a number that is different for each step.
  std::uint64_t number() const { return number_; }
  // Adds a page that has a slot to Step::pages, unless it is there already, and returns its index.
  int list_page(Page* page);
  // Returns the row that writes the KV at this offset of a listed page, or -1 if an earlier step
  // wrote it.
  int writer_of(const Page* page, int offset) const;
  // This does the same for the page's recent part.
  int recent_writer_of(const Page* page, int offset) const;
  // Lists a page that has its checkpoint and its recent part, together with those.
  int list_page_with_parts(Page* page);

 private:
  // A page on which the current run may need rows.
  struct OpenPage {
    Page* page;
    // The page lies between a checkpoint and some work, so its parts have to be computed.
    bool needs_parts = false;
    // The page has that checkpoint.
    bool resumes = false;
  };

  void collect_open_pages(const ScheduledRun& run);
  // Returns the first offset at which the run needs a row, counting on the copies from siblings.
  int first_row_on(const OpenPage& open, const ScheduledRun& run) const;
  bool add_page(ScheduledRun& run, const OpenPage& open, int& budget);
  // Gives the page a slot on the device, and what it can copy. Returns false if the page has to
  // wait for a later step.
  bool make_resident(Page* page, int positions);
  // Returns the sibling that has more KV for the page's first `positions` than the page, if any.
  RadixTree::Donor donor_for(const Page* page, int positions) const;
  // Adds the rows from `first` on, and returns the offset after the last that the step now has.
  int add_page_rows(ScheduledRun& run, Page* page, int first, int& budget);
  int add_row(Page* page, int offset, bool writes_kv);
  // Returns the step's row at this offset of the page, or -1 if it has none.
  int row_at(const Page* page, int offset) const;
  // Returns how many of the page's positions have their KV in its slot before this step runs.
  int computed_before_step(const Page* page) const;

  RadixTree* tree_;
  bool lists_ancestors_;
  std::uint64_t number_ = 0;
  Step step_;
  StepParts parts_;
  std::vector<OutputRow> outputs_;
  std::vector<Cursor> row_paths_;
  // This maps a position to its row. The key is the page's index in Step::pages times kPageTokens,
  // plus the offset in the page.
  std::unordered_map<int, int> row_by_position_;
  // The current run may need rows on these pages. The path's last page comes first.
  std::vector<OpenPage> open_pages_;
  // This is a temporary of list_page(), and is a member only to save allocations.
  std::vector<Page*> unlisted_;
  WorkCounts counts_;
};

}  // namespace reasoning_core
