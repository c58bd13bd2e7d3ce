#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "backend/step.h"
#include "cache/radix_tree.h"
#include "schedule/scheduled_run.h"

namespace reasoning_core {

// A run's next output comes from this row of the step.
struct OutputRow {
  ScheduledRun* run;
  int row;
};

struct WorkCounts {
  std::int64_t tokens_computed = 0;
  std::int64_t tokens_recomputed = 0;
  std::int64_t pages_copied = 0;
};

// Adds the rows that running runs need to a step. A position counts as computed as soon as it
// has a row, so the next run on the same page finds it done and shares that row.
class StepBuilder {
 public:
  StepBuilder(RadixTree& tree, bool lists_ancestors)
      : tree_(&tree), lists_ancestors_(lists_ancestors) {}

  void begin();
  // About how many rows the run needs. Never more than the truth for one that is decoding.
  int rows_needed(const ScheduledRun& run);
  // Adds rows in position order, taking them from `budget`. True if it needs no more.
  bool add(ScheduledRun& run, int& budget);

  Step& step() { return step_; }
  const std::vector<OutputRow>& outputs() const { return outputs_; }
  const WorkCounts& counts() const { return counts_; }
  // [row]: the path that ends with each row that add() made. Valid until the tree changes.
  const std::vector<Cursor>& row_paths() const { return row_paths_; }

  // For those who add rows of their own. The number tells one step from another.
  std::uint64_t number() const { return number_; }
  // Lists a page that has a slot in the step, and gives its place there.
  int enlist(Page* page);
  // The row that writes this position of a listed page, or -1 if an earlier step did.
  int writer_of(const Page* page, int offset) const;

 private:
  void collect_open_pages(const ScheduledRun& run);
  bool make_resident(Page* page, int positions);
  bool add_page_rows(ScheduledRun& run, Page* page, int positions, int& budget);
  int add_row(Page* page, int offset, bool writes_kv);
  int settled(const Page* page) const;

  RadixTree* tree_;
  bool lists_ancestors_;
  std::uint64_t number_ = 0;
  Step step_;
  std::vector<OutputRow> outputs_;
  std::vector<Cursor> row_paths_;
  std::unordered_map<int, int> rows_;  // Step page * kPageTokens + offset -> row.
  std::vector<Page*> open_pages_;      // Last page first.
  std::vector<Page*> unlisted_;
  WorkCounts counts_;
};

}  // namespace reasoning_core
