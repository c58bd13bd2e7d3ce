#include "schedule/step_builder.h"

#include <algorithm>
#include <ranges>

#include "base/numeric.h"
#include "cache/transfer.h"

namespace reasoning_core {
namespace {

int positions_on(const Page* page, const Sequence& sequence) {
  return std::min(kPageTokens, sequence.cursor.length - page->first_position());
}

// The first offset on the page at which the sequence needs a row.
int first_needed(const Page* page, const Sequence& sequence) {
  return std::clamp(sequence.next_output - page->first_position(), 0, page->computed);
}

}  // namespace

void StepBuilder::begin() {
  ++number_;
  step_.clear();
  outputs_.clear();
  row_paths_.clear();
  rows_.clear();
}

// The end of the path, back to where nothing more is needed. For decoding that is a page or two.
void StepBuilder::collect_open_pages(const Sequence& sequence) {
  open_pages_.clear();
  for (Page* page = sequence.cursor.page; !page->is_root(); page = page->parent) {
    if (page->path_ready && page->first_position() + kPageTokens <= sequence.next_output) break;
    open_pages_.push_back(page);
  }
}

int StepBuilder::rows_needed(const Sequence& sequence) {
  collect_open_pages(sequence);
  int rows = 0;
  for (const Page* page : open_pages_) {
    const int positions = positions_on(page, sequence);
    const int copied = page->slot == kNoSlot ? RadixTree::find_donor(page, positions).positions : 0;
    rows += std::max(0, positions - std::max(copied, first_needed(page, sequence)));
  }
  return rows;
}

bool StepBuilder::add(Sequence& sequence, int& budget) {
  collect_open_pages(sequence);
  for (Page* page : std::views::reverse(open_pages_)) {
    const int positions = positions_on(page, sequence);
    if (page->slot == kNoSlot && (budget == 0 || !make_resident(page, positions))) return false;
    if (!add_page_rows(sequence, page, positions, budget)) return false;
    page->path_ready = page->computed == kPageTokens;
  }
  return true;
}

int StepBuilder::settled(const Page* page) const {
  if (page->transfer && page->transfer->route == Route::kFromDisk) return 0;
  return page->step == number_ ? page->computed_before_step : page->computed;
}

// Copy-on-write happens here: a page that forked off a sibling starts from that sibling's KV. If
// this very step or a restore is still to write it, the page waits, so that nothing is computed
// twice.
bool StepBuilder::make_resident(Page* page, int positions) {
  RadixTree::Donor donor = RadixTree::find_donor(page, positions);
  if (donor.page && settled(donor.page) < donor.positions) return false;
  PagePool& pool = tree_->pool();
  if (pool.device.free() == 0) return false;
  pool.place(page, pool.device.take());
  page->computed = donor.positions;
  if (donor.page) {
    step_.copies.push_back({donor.page->slot, page->slot, donor.positions});
    ++counts_.pages_copied;
  }
  return true;
}

bool StepBuilder::add_page_rows(Sequence& sequence, Page* page, int positions, int& budget) {
  for (int offset = first_needed(page, sequence); offset < positions; ++offset) {
    const auto shared = rows_.find(enlist(page) * kPageTokens + offset);
    int row = 0;
    if (shared != rows_.end()) {
      row = shared->second;
    } else {
      if (budget == 0) return false;
      --budget;
      const bool writes_kv = offset >= page->computed;
      row = add_row(page, offset, writes_kv);
      sequence.rows_written += writes_kv ? 1 : 0;
    }
    if (page->first_position() + offset == sequence.next_output) {
      outputs_.push_back({&sequence, row});
      ++sequence.next_output;
    }
  }
  return true;
}

int StepBuilder::add_row(Page* page, int offset, bool writes_kv) {
  if (writes_kv) {
    ++counts_.tokens_computed;
    if (offset < page->ever_computed) ++counts_.tokens_recomputed;
    tree_->mark_computed(page, offset + 1);
  }
  const int row = count_of(step_.rows);
  step_.rows.push_back(
      {page->tokens[offset], page->first_position() + offset, page->step_index, writes_kv});
  rows_[page->step_index * kPageTokens + offset] = row;
  row_paths_.push_back({page, page->first_position() + offset + 1});
  return row;
}

int StepBuilder::writer_of(const Page* page, int offset) const {
  return offset < settled(page) ? -1 : rows_.at(page->step_index * kPageTokens + offset);
}

// After those of its ancestors that are not there yet.
int StepBuilder::enlist(Page* page) {
  unlisted_.clear();
  for (Page* above = page; !above->is_root() && above->step != number_; above = above->parent) {
    unlisted_.push_back(above);
    if (!lists_ancestors_) break;
  }
  for (Page* added : std::views::reverse(unlisted_)) {
    added->step = number_;
    added->step_index = count_of(step_.pages);
    added->computed_before_step = added->computed;
    step_.pages.push_back({added->slot, added->parent->is_root() ? -1 : added->parent->step_index});
  }
  return page->step_index;
}

}  // namespace reasoning_core
