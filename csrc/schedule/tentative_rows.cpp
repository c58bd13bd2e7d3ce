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
  scratch_pages_[scratch_index].next_offset = position % kPageTokens + 1;
  std::vector<Row>& rows = builder.step().rows;
  nodes_.resize(std::max(count_of(nodes_), node + 1));
  nodes_[node] = {parent, scratch_index, position, builder.number(), count_of(rows)};
  rows.push_back({token, position, list_page(builder, scratch_index), true});
  return nodes_[node].row;
}

int TentativeRows::list_page(StepBuilder& builder, int scratch_index) {
  const int last_page = builder.list_page(page_);
  if (scratch_index == 0) return last_page;
  ScratchPage& own = scratch_pages_[scratch_index];
  if (own.step != builder.number()) {
    std::vector<StepPage>& pages = builder.step().pages;
    const int above = own.previous < 0 ? pages[last_page].parent : list_page(builder, own.previous);
    own.step = builder.number();
    own.index_in_step = count_of(pages);
    pages.push_back({own.slot, above});
  }
  return own.index_in_step;
}

int TentativeRows::new_scratch_page(StepBuilder& builder, int parent) {
  ++slots_wanted_;
  SlotRange& device = tree_->pool().device;
  if (device.free() == 0) return -1;
  const Node& above = nodes_[parent];
  const bool starts_page = (above.position + 1) % kPageTokens == 0;
  scratch_pages_.push_back(
      {device.allocate(),
       starts_page ? above.scratch_index : scratch_pages_[above.scratch_index].previous, -1, true});
  if (!starts_page) fill_from_ancestors(builder, parent, scratch_pages_.back().slot);
  return count_of(scratch_pages_) - 1;
}

// Gives a new scratch page the KV of the earlier positions in its span. Rows of this step write
// their KV to it as mirrors, and the KV of earlier steps is copied.
void TentativeRows::fill_from_ancestors(StepBuilder& builder, int parent, Slot slot) {
  Step& step = builder.step();
  builder.list_page(page_);
  int positions = nodes_[parent].position % kPageTokens + 1;
  for (int node = parent; positions > 0; --positions) {
    const Node& ancestor = nodes_[node];
    int row = ancestor.step == builder.number() ? ancestor.row : kNoRow;
    if (node == 0) row = builder.writer_of(page_, positions - 1);
    if (row < 0) break;
    step.mirrors.push_back({row, slot});
    node = std::max(0, ancestor.parent);
  }
  if (positions > 0)
    step.copies.push_back({scratch_pages_[nodes_[parent].scratch_index].slot, slot, positions});
}

// A scratch page has the KV of all the path's positions in its span, so its slot can simply become
// the page's slot.
bool TentativeRows::keep(int node, Cursor path) {
  if (!has(node)) return false;
  Page* page = path.page;
  const int positions = path.length - page->first_position();
  if (page->kv.computed >= positions || page->kv.transfer || page->kv.record != kNoRecord)
    return false;
  ScratchPage& scratch_page = scratch_pages_[nodes_[node].scratch_index];
  if (page->kv.slot != scratch_page.slot) {
    if (!std::exchange(scratch_page.owned, false)) return false;
    if (page->kv.slot != kNoSlot) tree_->pool().free_slot(page->kv.slot);
    tree_->pool().place(&page->kv, scratch_page.slot);
  }
  tree_->mark_computed(&page->kv, positions);
  return true;
}

void TentativeRows::end() {
  for (const ScratchPage& scratch_page : scratch_pages_) {
    if (scratch_page.owned) tree_->pool().free_slot(scratch_page.slot);
  }
  scratch_pages_.clear();
  nodes_.clear();
  slots_wanted_ = 0;
}

int TentativeRows::slots_held() const {
  return static_cast<int>(std::ranges::count(scratch_pages_, true, &ScratchPage::owned));
}

}  // namespace reasoning_core
