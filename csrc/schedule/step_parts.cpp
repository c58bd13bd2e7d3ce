#include "schedule/step_parts.h"

#include <algorithm>
#include <utility>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

// A chat's next turn repeats the prompt, except that a template may change its last few tokens.
constexpr int kUnstablePromptEnd = 8;

// Says whether some later request is likely to start from the page: because it has the end of the
// prompt, or because prompts part there.
bool deserves_checkpoint(const Page* page, const ScheduledRun& run) {
  if (page->index % kPagesBetweenCheckpoints == 0) return true;
  if (page->first_position() >= run.prompt_length) return false;
  return page->first_position() + kPageTokens >= run.prompt_length - kUnstablePromptEnd ||
         page->parent->children.size() > 1;
}

}  // namespace

void StepParts::begin(std::uint64_t step_number) {
  number_ = step_number;
  last_page_ = nullptr;
  new_anchors_.clear();
  entered_.clear();
}

bool StepParts::has_recent(const Page* page) const {
  return is_listed(page) || checkpoints_->positions_in(page, page->recent) > 0;
}

bool StepParts::lacks_state_before(const Page* page) const {
  return checkpoints_->sizes().state_slots > 0 && page->index > 0 &&
         checkpoints_->positions_in(page->parent, page->parent->state) == 0;
}

// Copies are made before any row, so a donor offers only what it had before this step.
RadixTree::Donor StepParts::find_donor(const Page* page, int positions) const {
  return RadixTree::find_donor(page, positions, [this](const Page* sibling) {
    return is_listed(sibling) ? entry_of(sibling).recorded
                              : checkpoints_->positions_in(sibling, sibling->recent);
  });
}

int StepParts::first_unrecorded(const Page* page, int positions, bool resumes) const {
  if (has_recent(page)) return checkpoints_->positions_in(page, page->recent);
  return records_at_once(resumes) ? find_donor(page, positions).positions : 0;
}

int StepParts::slots_to_end_on(const Page* page) const {
  const PartSizes& sizes = checkpoints_->sizes();
  return (has_recent(page) ? 0 : sizes.recent_slots) +
         (lacks_state_before(page) ? sizes.state_slots : 0);
}

// If the page turns out to need no row, the rows end where they do now, so that must stay possible.
bool StepParts::has_room_for(const Page* page, bool resumes, int other_slots) const {
  const int at_once =
      records_at_once(resumes) && !has_recent(page) ? checkpoints_->sizes().recent_slots : 0;
  const int to_end_before = last_page_ ? slots_to_end_on(last_page_) + at_once : 0;
  return tree_->pool().device.free() >=
         other_slots + std::max(slots_to_end_on(page), to_end_before);
}

void StepParts::list(const Page* page, const Part& part) {
  // A simulation's steps leave out the pages that have no rows.
  if (page->in_step.number != number_) return;
  StepPage& entry = entry_of(page);
  int& first_slot = &part == &page->state ? entry.state : entry.recent;
  if (first_slot != kNoPart) return;
  first_slot = count_of(step_->part_slots);
  for (const auto& block : part.blocks) step_->part_slots.push_back(block->slot);
  if (&part == &page->recent) entry.recorded = checkpoints_->positions_in(page, part);
}

void StepParts::list_around(Page* page) {
  checkpoints_->for_each_part(page, [this](const Page* owner, const Part& part) {
    if (is_listed(owner) && &part == &owner->recent) return;
    if (checkpoints_->positions_in(owner, part) == kPageTokens) list(owner, part);
  });
  if (has_recent(page)) list(page, page->recent);
}

void StepParts::enter(Page* page, int positions, bool resumes) {
  entered_.push_back(page);
  list_around(page);
  if (records_at_once(resumes) && !has_recent(page))
    place_recent(page, find_donor(page, positions));
}

// A page that forked from a sibling starts as a copy, just as its KV does.
void StepParts::place_recent(Page* page, RadixTree::Donor donor) {
  checkpoints_->allocate(page, page->recent);
  checkpoints_->mark_computed(page->recent, donor.positions);
  list(page, page->recent);
  for (int i = 0; donor.page && i < count_of(page->recent.blocks); ++i) {
    step_->part_copies.push_back(
        {donor.page->recent.blocks[i]->slot, page->recent.blocks[i]->slot, kPageTokens});
  }
}

void StepParts::place_state_before(Page* page) {
  if (!lacks_state_before(page)) return;
  Page* const parent = page->parent;
  checkpoints_->allocate(parent, parent->state);
  checkpoints_->mark_computed(parent->state, kPageTokens);
  list(parent, parent->state);
  if (parent->in_step.number == number_) entry_of(parent).writes_state = true;
}

void StepParts::note_rows(const ScheduledRun& run, Page* page, int end) {
  if (is_listed(page)) checkpoints_->mark_computed(page->recent, end);
  last_page_ = page;
  last_end_ = end;
  const bool keeps = deserves_checkpoint(page, run);
  if (keeps || page->parent->state.holds > 0) place_state_before(page);
  if (keeps) checkpoints_->keep(page);
}

void StepParts::end_rows(ScheduledRun& run) {
  Page* const page = std::exchange(last_page_, nullptr);
  if (!page) return;
  place_state_before(page);
  if (!has_recent(page)) place_recent(page, {});
  checkpoints_->mark_computed(page->recent, last_end_);
  new_anchors_.emplace_back(&run, page);
}

// Each new place is held before any old one is let go, since two runs may be trading places.
void StepParts::finish() {
  std::vector<Page*> holds(new_anchors_.size());
  for (std::size_t i = 0; i < holds.size(); ++i)
    tree_->move_anchor(holds[i], new_anchors_[i].second, false);
  for (const auto& [run, page] : new_anchors_) tree_->move_anchor(run->anchor, page, true);
  for (Page*& hold : holds) tree_->move_anchor(hold, nullptr, false);
  for (Page* page : entered_) checkpoints_->drop_unneeded(page);
  new_anchors_.clear();
  entered_.clear();
}

}  // namespace reasoning_core
