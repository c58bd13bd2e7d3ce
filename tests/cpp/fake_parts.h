#pragma once

#include <functional>
#include <set>
#include <stdexcept>

#include "backend/step.h"
#include "base/numeric.h"

namespace reasoning_core::test {

// Plays the layers with windows or recurrent states for a FakeBackend, in one step. Each slot of a
// part gets a tagged copy of the page's fake KV. All writes come first, and then the step throws if
// a row would read anything else, or something that the step does not list.
class FakeParts {
 public:
  using Words = std::function<std::uint64_t*(Slot)>;

  // The step's KV must have been written.
  FakeParts(const Step& step, PartSizes sizes, Words words)
      : step_(&step), sizes_(sizes), words_(std::move(words)), computed_(step.pages.size()) {}

  void run() {
    for (const PageCopy& copy : step_->part_copies)
      std::copy_n(words_(copy.from), kPageTokens, words_(copy.to));
    for (const Row& row : step_->rows) write(row.page, row.position % kPageTokens);
    for (const auto [row, page] : step_->recent_mirrors)
      write(page, step_->rows[row].position % kPageTokens);
    for (const StepPage& page : step_->pages) {
      for (int i = 0; page.writes_state && i < sizes_.state_slots; ++i)
        *part(page.state, i) = state_of(page, i);
      unfolded_ += page.writes_state ? 1 : 0;
    }
    for (int page = 0; page < count_of(computed_); ++page) {
      if (!computed_[page].empty()) check_reads(page);
    }
    require(unfolded_ == 0, "a state is to be written, but no row follows it");
  }

 private:
  static void require(bool holds, const char* problem) {
    if (!holds) throw std::logic_error(problem);
  }

  std::uint64_t* part(int first, int index) const {
    return words_(step_->part_slots.at(first + index));
  }
  std::uint64_t record_of(const StepPage& page, int offset, int index) const {
    return words_(page.slot)[offset] + 1 + index;
  }
  std::uint64_t state_of(const StepPage& page, int index) const {
    return ~record_of(page, kPageTokens - 1, index);
  }

  void write(int index, int offset) {
    computed_[index].insert(offset);
    const StepPage& page = step_->pages[index];
    for (int i = 0; page.recent != kNoPart && offset >= page.recorded && i < sizes_.recent_slots;
         ++i)
      part(page.recent, i)[offset] = record_of(page, offset, i);
  }

  void check_reads(int index) {
    check_positions(index, *computed_[index].rbegin() + 1);
    int above = step_->pages[index].parent;
    for (int left = sizes_.window_pages; left > 0 && above >= 0;
         --left, above = step_->pages[above].parent)
      check_positions(above, kPageTokens);
    if (sizes_.state_slots > 0) check_state_after(step_->pages[index].parent);
  }

  void check_positions(int index, int count) const {
    const StepPage& page = step_->pages[index];
    require(page.recent != kNoPart || sizes_.window_pages == 0,
            "a page within a window has no recent part");
    for (int offset = 0; offset < count; ++offset) {
      require(
          computed_[index].contains(offset) || (page.recent != kNoPart && offset < page.recorded),
          "a position has neither a row nor a record");
      for (int i = 0; page.recent != kNoPart && i < sizes_.recent_slots; ++i)
        require(part(page.recent, i)[offset] == record_of(page, offset, i), "a record is wrong");
    }
  }

  void check_state_after(int index) {
    if (index < 0 || !checked_.insert(index).second) return;
    const StepPage& page = step_->pages[index];
    for (int i = 0; page.state != kNoPart && i < sizes_.state_slots; ++i)
      require(*part(page.state, i) == state_of(page, i), "a state is wrong");
    if (page.state != kNoPart && !page.writes_state) return;
    unfolded_ -= page.writes_state ? 1 : 0;
    check_positions(index, kPageTokens);
    check_state_after(page.parent);
  }

  const Step* step_;
  PartSizes sizes_;
  Words words_;
  // This has the offsets at which each page has a row, or gets one mirrored.
  std::vector<std::set<int>> computed_;
  std::set<int> checked_;
  int unfolded_ = 0;
};

}  // namespace reasoning_core::test
