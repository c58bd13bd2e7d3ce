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

bool has_work(const Page* page, const ScheduledRun& run) {
  return first_needed(page, run) < positions_on(page, run);
}

// Says whether neither the page nor any above it can have work.
bool is_settled(const Page* page, const ScheduledRun& run) {
  return page->is_root() ||
         (page->path_ready && page->first_position() + kPageTokens <= run.next_output);
}

}  // namespace

void StepBuilder::begin() {
  ++number_;
  step_.clear();
  parts_.begin(number_);
  outputs_.clear();
  row_paths_.clear();
  row_by_position_.clear();
}

Page* StepBuilder::first_page_with_work(const ScheduledRun& run) {
  Page* first = run.cursor.page;
  for (Page* page = first; !is_settled(page, run); page = page->parent) {
    if (has_work(page, run)) first = page;
  }
  return first;
}

// Walks back from the path's end until it meets a page that needs no rows, and nor do its
// ancestors. For a decoding run, that takes a page or two. Even a run that wants no output leaves a
// checkpoint at its last page.
void StepBuilder::collect_open_pages(const ScheduledRun& run) {
  open_pages_.clear();
  const Checkpoints& checkpoints = tree_->checkpoints();
  Page* page = run.cursor.page;
  // While this is set, the walk is on its way back to this page's checkpoint.
  const Page* start = nullptr;
  if (run.anchor) {
    const Page* nearest = checkpoints.nearest(page);
    if (has_work(page, run) || nearest != page) start = nearest;
  }
  for (; start || !is_settled(page, run); page = page->parent) {
    if (run.anchor && !start && has_work(page, run)) start = checkpoints.nearest(page);
    open_pages_.push_back({page, start != nullptr, start == page});
    if (start == page) start = nullptr;
  }
}

int StepBuilder::first_row_on(const OpenPage& open, const ScheduledRun& run) const {
  const Page* page = open.page;
  const int positions = positions_on(page, run);
  const int has_kv = std::max(page->kv.computed, donor_for(page, positions).positions);
  const int first = std::clamp(run.next_output - page->first_position(), 0, has_kv);
  return open.needs_parts ? std::min(first, parts_.first_unrecorded(page, positions, open.resumes))
                          : first;
}

int StepBuilder::rows_needed(const ScheduledRun& run) {
  collect_open_pages(run);
  int rows = 0;
  for (const OpenPage& open : open_pages_)
    rows += std::max(0, positions_on(open.page, run) - first_row_on(open, run));
  return rows;
}

bool StepBuilder::add(ScheduledRun& run, int& budget) {
  collect_open_pages(run);
  const bool caught_up =
      std::ranges::all_of(std::views::reverse(open_pages_),
                          [&](const OpenPage& open) { return add_page(run, open, budget); });
  parts_.end_rows(run);
  return caught_up;
}

bool StepBuilder::add_page(ScheduledRun& run, const OpenPage& open, int& budget) {
  Page* const page = open.page;
  const int positions = positions_on(page, run);
  const int first = first_row_on(open, run);
  const bool lacks_slot = page->kv.slot == kNoSlot;
  if (budget == 0 && (lacks_slot || (first < positions && row_at(page, first) < 0))) return false;
  if (open.needs_parts && !parts_.has_room_for(page, open.resumes, lacks_slot ? 1 : 0))
    return false;
  if (!make_resident(page, positions)) return false;
  if (open.needs_parts) {
    list_page(page);
    parts_.enter(page, positions, open.resumes);
  }
  const int end = first < positions ? add_page_rows(run, page, first, budget) : positions;
  if (open.needs_parts && first < end) parts_.note_rows(run, page, end);
  if (end < positions) return false;
  page->path_ready = page->kv.computed == kPageTokens;
  return true;
}

int StepBuilder::computed_before_step(const Page* page) const {
  if (page->kv.transfer && page->kv.transfer->route == Route::kFromDisk) return 0;
  return page->in_step.number == number_ ? page->in_step.computed_before : page->kv.computed;
}

// A page with a slot can fall behind a sibling too, when both were given the same tokens next. One
// row is not worth a search, and a page that has rows in this step can take no copy before them.
RadixTree::Donor StepBuilder::donor_for(const Page* page, int positions) const {
  const Block& kv = page->kv;
  if (kv.slot != kNoSlot && (positions - kv.computed <= 1 || page->in_step.number == number_))
    return {};
  const RadixTree::Donor donor = RadixTree::find_donor(page, positions);
  return donor.positions > kv.computed ? donor : RadixTree::Donor();
}

// Copy-on-write happens here: a page that forked from a sibling starts as a copy of that sibling's
// KV. If this step or a restore from disk has yet to write that KV, the page waits, so that nothing
// is computed twice.
bool StepBuilder::make_resident(Page* page, int positions) {
  const RadixTree::Donor donor = donor_for(page, positions);
  if (donor.page && computed_before_step(donor.page) < donor.positions) return false;
  if (PagePool& pool = tree_->pool(); page->kv.slot == kNoSlot) {
    if (pool.device.free() == 0) return false;
    pool.place(&page->kv, pool.device.allocate());
  }
  if (!donor.page) return true;
  page->kv.computed = donor.positions;
  step_.copies.push_back({donor.page->kv.slot, page->kv.slot, donor.positions});
  ++counts_.pages_copied;
  return true;
}

int StepBuilder::add_page_rows(ScheduledRun& run, Page* page, int first, int& budget) {
  list_page(page);
  const int positions = positions_on(page, run);
  for (int offset = first; offset < positions; ++offset) {
    const bool is_output = page->first_position() + offset == run.next_output;
    int row = row_at(page, offset);
    if (row < 0) {
      if (budget == 0) return offset;
      --budget;
      const bool writes_kv = offset >= page->kv.computed;
      row = add_row(page, offset, writes_kv);
      run.rows_written += writes_kv || !is_output ? 1 : 0;
      counts_.tokens_replayed += writes_kv || is_output ? 0 : 1;
    }
    if (!is_output) continue;
    outputs_.push_back({&run, row});
    ++run.next_output;
  }
  return positions;
}

int StepBuilder::row_at(const Page* page, int offset) const {
  if (page->in_step.number != number_) return -1;
  const auto found = row_by_position_.find(page->in_step.index * kPageTokens + offset);
  return found == row_by_position_.end() ? -1 : found->second;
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
  return offset < computed_before_step(page) ? -1 : row_at(page, offset);
}

int StepBuilder::recent_writer_of(const Page* page, int offset) const {
  return offset < step_.pages[page->in_step.index].recorded ? -1 : row_at(page, offset);
}

int StepBuilder::list_page_with_parts(Page* page) {
  const int index = list_page(page);
  if (tree_->part_sizes().any()) parts_.list_around(page);
  return index;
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
