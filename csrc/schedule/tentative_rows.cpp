#include "schedule/tentative_rows.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core {

void TentativeRows::begin(RadixTree& tree, Cursor path) {
  tree_ = &tree;
  page_ = path.page;
  const int used = path.length - page_->first_position();
  const bool has_end_to_itself = page_->count == used && page_->pins == 1;
  scratch_pages_.assign(1, {page_->kv.slot, -1, has_end_to_itself ? used : -1, false});
  for (const auto& block : page_->recent.blocks) scratch_pages_[0].recent.push_back(block->slot);
  nodes_.assign(1, {.scratch_index = 0, .position = path.length - 1});
}

bool TentativeRows::has(int node) const {
  return node < count_of(nodes_) && nodes_[node].scratch_index >= 0;
}

int TentativeRows::add(StepBuilder& builder, int node, int parent, Token token) {
  const int position = nodes_[parent].position + 1;
  int scratch_index = nodes_[parent].scratch_index;
  if (scratch_pages_[scratch_index].next_offset != position % kPageTokens)
    scratch_index = new_scratch_page(builder, parent);
  if (scratch_index < 0) return kNoRow;
  const int page = list_page(builder, scratch_index);
  scratch_pages_[scratch_index].next_offset = position % kPageTokens + 1;
  std::vector<Row>& rows = builder.step().rows;
  nodes_.resize(std::max(count_of(nodes_), node + 1));
  nodes_[node] = {parent, scratch_index, position, builder.number(), count_of(rows)};
  rows.push_back({token, position, page, true});
  return nodes_[node].row;
}

int TentativeRows::list_page(StepBuilder& builder, int scratch_index) {
  if (ScratchPage& own = scratch_pages_[0];
      std::exchange(own.step, builder.number()) != builder.number()) {
    own.index_in_step = builder.list_page_with_parts(page_);
    // Earlier steps may have put drafts behind the positions that the radix tree knows of.
    int& recorded = builder.step().pages[own.index_in_step].recorded;
    if (builder.recent_writer_of(page_, nodes_[0].position % kPageTokens) < 0)
      recorded = std::max(recorded, own.next_offset);
  }
  const int last_page = scratch_pages_[0].index_in_step;
  ScratchPage& own = scratch_pages_[scratch_index];
  if (own.step != builder.number()) {
    std::vector<StepPage>& pages = builder.step().pages;
    const int above = own.previous < 0 ? pages[last_page].parent : list_page(builder, own.previous);
    own.step = builder.number();
    own.index_in_step = count_of(pages);
    pages.push_back({own.slot, above});
    if (!own.recent.empty()) {
      std::vector<Slot>& slots = builder.step().part_slots;
      pages.back().recent = count_of(slots);
      pages.back().recorded = std::max(0, own.next_offset);
      slots.insert(slots.end(), own.recent.begin(), own.recent.end());
    }
  }
  return own.index_in_step;
}

int TentativeRows::new_scratch_page(StepBuilder& builder, int parent) {
  const PartSizes& sizes = tree_->part_sizes();
  const Node& above = nodes_[parent];
  const bool starts_page = (above.position + 1) % kPageTokens == 0;
  if (starts_page && sizes.state_slots > 0) return -1;
  slots_wanted_ += 1 + sizes.recent_slots;
  SlotRange& device = tree_->pool().device;
  if (device.free() <= sizes.recent_slots) return -1;
  const int previous =
      starts_page ? above.scratch_index : scratch_pages_[above.scratch_index].previous;
  ScratchPage& fresh =
      scratch_pages_.emplace_back(ScratchPage{device.allocate(), previous, -1, true});
  while (count_of(fresh.recent) < sizes.recent_slots) fresh.recent.push_back(device.allocate());
  fresh.owns_recent = true;
  const int index = count_of(scratch_pages_) - 1;
  if (!starts_page) fill_from_ancestors(builder, parent, index);
  return index;
}

template <class WriterOf, class MirrorRow>
int TentativeRows::mirror_ancestors(const StepBuilder& builder, int parent,
                                    const WriterOf& writer_of, const MirrorRow& mirror) const {
  int positions = nodes_[parent].position % kPageTokens + 1;
  for (int node = parent; positions > 0; --positions) {
    const Node& ancestor = nodes_[node];
    int row = ancestor.step == builder.number() ? ancestor.row : kNoRow;
    if (node == 0) row = (builder.*writer_of)(page_, positions - 1);
    if (row < 0) break;
    mirror(row);
    node = std::max(0, ancestor.parent);
  }
  return positions;
}

// Gives a new scratch page the earlier positions in its span. Rows of this step write to it as
// mirrors, and what earlier steps wrote is copied.
void TentativeRows::fill_from_ancestors(StepBuilder& builder, int parent, int scratch_index) {
  Step& step = builder.step();
  const int page = list_page(builder, scratch_index);
  const ScratchPage& own = scratch_pages_[scratch_index];
  const ScratchPage& source = scratch_pages_[nodes_[parent].scratch_index];
  const int positions = mirror_ancestors(builder, parent, &StepBuilder::writer_of,
                                         [&](int row) { step.mirrors.push_back({row, own.slot}); });
  if (positions > 0) step.copies.push_back({source.slot, own.slot, positions});
  if (own.recent.empty()) return;
  step.pages[page].recorded =
      mirror_ancestors(builder, parent, &StepBuilder::recent_writer_of,
                       [&](int row) { step.recent_mirrors.push_back({row, page}); });
  for (std::size_t i = 0; step.pages[page].recorded > 0 && i < own.recent.size(); ++i)
    step.part_copies.push_back({source.recent[i], own.recent[i], kPageTokens});
}

// A scratch page has the KV of all the path's positions in its span, so its slot can simply become
// the page's slot.
bool TentativeRows::keep(int node, Cursor path) {
  if (!has(node)) return false;
  Page* page = path.page;
  const int positions = path.length - page->first_position();
  ScratchPage& scratch_page = scratch_pages_[nodes_[node].scratch_index];
  if (!scratch_page.recent.empty()) keep_recent(scratch_page, page, positions);
  if (page->kv.computed >= positions || page->kv.transfer || page->kv.record != kNoRecord)
    return false;
  if (page->kv.slot != scratch_page.slot) {
    if (!std::exchange(scratch_page.owned, false)) return false;
    if (page->kv.slot != kNoSlot) tree_->pool().free_slot(page->kv.slot);
    tree_->pool().place(&page->kv, scratch_page.slot);
  }
  tree_->mark_computed(&page->kv, positions);
  return true;
}

void TentativeRows::keep_recent(ScratchPage& scratch_page, Page* page, int positions) {
  Checkpoints& checkpoints = tree_->checkpoints();
  if (checkpoints.positions_in(page, page->recent) >= positions) return;
  const auto slot_of = [](const auto& block) { return block->slot; };
  if (!std::ranges::equal(page->recent.blocks, scratch_page.recent, {}, slot_of)) {
    if (!std::exchange(scratch_page.owns_recent, false)) return;
    checkpoints.adopt(page, page->recent, scratch_page.recent);
  }
  checkpoints.mark_computed(page->recent, positions);
}

void TentativeRows::end() {
  for (const ScratchPage& scratch_page : scratch_pages_) {
    if (scratch_page.owned) tree_->pool().free_slot(scratch_page.slot);
    if (!scratch_page.owns_recent) continue;
    for (const Slot slot : scratch_page.recent) tree_->pool().free_slot(slot);
  }
  scratch_pages_.clear();
  nodes_.clear();
  slots_wanted_ = 0;
}

int TentativeRows::slots_held() const {
  int slots = 0;
  for (const ScratchPage& scratch_page : scratch_pages_)
    slots += (scratch_page.owned ? 1 : 0) +
             (scratch_page.owns_recent ? count_of(scratch_page.recent) : 0);
  return slots;
}

}  // namespace reasoning_core
