#include "schedule/step_builder.h"

#include <algorithm>
#include <ranges>

#include "base/numeric.h"
#include "cache/transfer.h"

namespace reasoning_core {
namespace {

int positions_on(const Page* page, const ScheduledRun& run) {
  return std::min(kPageTokens, run.cursor.length - page->first_position());
}

// Returns the first offset in the page at which the run needs a row, for its KV or its output.
int first_needed(const Page* page, const ScheduledRun& run) {
  return std::clamp(run.next_output - page->first_position(), 0, page->kv.computed);
}

}  // namespace

void StepBuilder::begin() {
  ++number_;
  step_.clear();
  outputs_.clear();
  row_paths_.clear();
  row_by_position_.clear();
}

// Walks back from the path's end until it meets a page that needs no rows, and nor do its
// ancestors. For a decoding run, that takes a page or two.
void StepBuilder::collect_open_pages(const ScheduledRun& run) {
  open_pages_.clear();
  for (Page* page = run.cursor.page; !page->is_root(); page = page->parent) {
    if (page->path_ready && page->first_position() + kPageTokens <= run.next_output) break;
    open_pages_.push_back(page);
  }
}

int StepBuilder::rows_needed(const ScheduledRun& run) {
  collect_open_pages(run);
  int rows = 0;
  for (const Page* page : open_pages_) {
    const int positions = positions_on(page, run);
    const int copied =
        page->kv.slot == kNoSlot ? RadixTree::find_donor(page, positions).positions : 0;
    rows += std::max(0, positions - std::max(copied, first_needed(page, run)));
  }
  return rows;
}

bool StepBuilder::add(ScheduledRun& run, int& budget) {
  collect_open_pages(run);
  for (Page* page : std::views::reverse(open_pages_)) {
    const int positions = positions_on(page, run);
    if (page->kv.slot == kNoSlot && (budget == 0 || !make_resident(page, positions))) return false;
    if (!add_page_rows(run, page, positions, budget)) return false;
    page->path_ready = page->kv.computed == kPageTokens;
  }
  return true;
}

int StepBuilder::computed_before_step(const Page* page) const {
  if (page->kv.transfer && page->kv.transfer->route == Route::kFromDisk) return 0;
  return page->in_step.number == number_ ? page->in_step.computed_before : page->kv.computed;
}

// Copy-on-write happens here: a page that forked from a sibling starts as a copy of that sibling's
// KV. If this step or a restore from disk has yet to write that KV, the page waits, so that nothing
// is computed twice.
bool StepBuilder::make_resident(Page* page, int positions) {
  RadixTree::Donor donor = RadixTree::find_donor(page, positions);
  if (donor.page && computed_before_step(donor.page) < donor.positions) return false;
  PagePool& pool = tree_->pool();
  if (pool.device.free() == 0) return false;
  pool.place(&page->kv, pool.device.allocate());
  page->kv.computed = donor.positions;
  if (donor.page) {
    step_.copies.push_back({donor.page->kv.slot, page->kv.slot, donor.positions});
    ++counts_.pages_copied;
  }
  return true;
}

bool StepBuilder::add_page_rows(ScheduledRun& run, Page* page, int positions, int& budget) {
  for (int offset = first_needed(page, run); offset < positions; ++offset) {
    const auto shared = row_by_position_.find(list_page(page) * kPageTokens + offset);
    int row = 0;
    if (shared != row_by_position_.end()) {
      row = shared->second;
    } else {
      if (budget == 0) return false;
      --budget;
      const bool writes_kv = offset >= page->kv.computed;
      row = add_row(page, offset, writes_kv);
      run.rows_written += writes_kv ? 1 : 0;
    }
    if (page->first_position() + offset == run.next_output) {
      outputs_.push_back({&run, row});
      ++run.next_output;
    }
  }
  return true;
}

int StepBuilder::add_row(Page* page, int offset, bool writes_kv) {
  if (writes_kv) {
    ++counts_.tokens_computed;
    if (offset < page->kv.ever_computed) ++counts_.tokens_recomputed;
    tree_->mark_computed(&page->kv, offset + 1);
  }
  const int row = count_of(step_.rows);
  step_.rows.push_back(
      {page->tokens[offset], page->first_position() + offset, page->in_step.index, writes_kv});
  row_by_position_[page->in_step.index * kPageTokens + offset] = row;
  row_paths_.push_back({page, page->first_position() + offset + 1});
  return row;
}

int StepBuilder::writer_of(const Page* page, int offset) const {
  return offset < computed_before_step(page)
             ? -1
             : row_by_position_.at(page->in_step.index * kPageTokens + offset);
}

// A parent must precede its children in Step::pages, so unlisted ancestors are added first.
int StepBuilder::list_page(Page* page) {
  unlisted_.clear();
  for (Page* above = page; !above->is_root() && above->in_step.number != number_;
       above = above->parent) {
    unlisted_.push_back(above);
    if (!lists_ancestors_) break;
  }
  for (Page* added : std::views::reverse(unlisted_)) {
    added->in_step.number = number_;
    added->in_step.index = count_of(step_.pages);
    added->in_step.computed_before = added->kv.computed;
    step_.pages.push_back(
        {added->kv.slot, added->parent->is_root() ? -1 : added->parent->in_step.index});
  }
  return page->in_step.index;
}

}  // namespace reasoning_core
