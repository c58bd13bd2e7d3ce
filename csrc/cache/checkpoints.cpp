#include "cache/checkpoints.h"

#include <algorithm>
#include <utility>

#include "base/numeric.h"
#include "cache/transfer.h"

namespace reasoning_core {

Page* Checkpoints::nearest(Page* page) const {
  return nearest(page, [this](const Page* owner, const Part& part) {
    return positions_in(owner, part) == kPageTokens;
  });
}

int Checkpoints::positions_in(const Page* page, const Part& part) const {
  if (part.blocks.empty() || count_of(part.blocks) < slots_of(page, part)) return 0;
  int positions = kPageTokens;
  for (const auto& block : part.blocks) {
    if (block->transfer && !is_readable_in_transfer(*block)) return 0;
    positions = std::min(positions, block->computed);
  }
  return positions;
}

Block* Checkpoints::block_of(Page* page, Part& part, int index) {
  while (count_of(part.blocks) <= index)
    part.blocks.push_back(std::make_unique<Block>(page, &part, count_of(part.blocks)));
  return part.blocks[index].get();
}

void Checkpoints::change_count(Part& part, int& count, int change) {
  count += change;
  if (count != (change > 0 ? 1 : 0)) return;
  if (part.is_needed()) {
    for (const auto& block : part.blocks) pool_->update_lru(block.get());
  } else {
    drop(part);
  }
}

// A recurrent layer's records take about half as much room as its state, and one page of rows
// brings them back. So a cursor holds its own page's recent part only if that has a window's KV.
void Checkpoints::count_cursor(Page* page, int change) {
  if (!sizes_.any()) return;
  page->cursors += change;
  if (page->cursors != (change > 0 ? 1 : 0)) return;
  if (page == last_records_) keep_last_records(nullptr);
  if (sizes_.window_pages > 0) change_count(page->recent, page->recent.holds, change);
  for_each_part(page, [&](Page* /*owner*/, Part& part) { change_count(part, part.holds, change); });
}

void Checkpoints::count_anchor(Page* page, int change) {
  page->anchors += change;
  if (page->anchors != (change > 0 ? 1 : 0)) return;
  change_count(page->recent, page->recent.holds, change);
  change_count(page->recent, page->recent.anchors, change);
  for_each_part(page,
                [&](Page* /*owner*/, Part& part) { change_count(part, part.anchors, change); });
}

void Checkpoints::keep_last_records(Page* page) {
  if (page) count_anchor(page, 1);
  if (Page* before = std::exchange(last_records_, page)) count_anchor(before, -1);
}

void Checkpoints::count_pin(Page* page, int change) {
  const auto count = [&](Page* owner, Part& part) {
    change_count(part, part.pins, change);
    if (part.pins != (change > 0 ? 1 : 0)) return;
    pinned_ += change * slots_of(owner, part);
    owner->tenant->pinned += change * slots_of(owner, part);
  };
  count(page, page->recent);
  for_each_part(page, count);
}

int Checkpoints::slots_to_pin(const Page* page) const {
  return page->is_root() ? 0 : sizes_.spare_slots() - spare() + slots_with_pins(page, 0);
}

int Checkpoints::slots_with_pins(const Page* page, int pins) const {
  int slots = 0;
  const auto count = [&](const Page* owner, const Part& part) {
    if (part.pins == pins) slots += slots_of(owner, part);
  };
  count(page, page->recent);
  for_each_part(page, count);
  return slots;
}

void Checkpoints::keep(Page* page) {
  for_each_part(page, [&](Page* /*owner*/, Part& part) {
    if (std::exchange(part.kept, true)) return;
    for (const auto& block : part.blocks) pool_->update_lru(block.get());
    queue_if_kept(part);
  });
}

void Checkpoints::queue_if_kept(const Part& part) {
  if (!part.kept) return;
  for (const auto& block : part.blocks) {
    if (block->computed == kPageTokens) pool_->queue_for_saving(block.get());
  }
}

void Checkpoints::allocate(Page* page, Part& part) {
  drop(part);
  for (int index = 0; index < slots_of(page, part); ++index)
    pool_->place(block_of(page, part, index), pool_->device.allocate());
}

void Checkpoints::adopt(Page* page, Part& part, std::span<const Slot> slots) {
  drop(part);
  for (int index = 0; index < count_of(slots); ++index)
    pool_->place(block_of(page, part, index), slots[index]);
}

void Checkpoints::mark_computed(Part& part, int positions) {
  for (const auto& block : part.blocks) block->computed = std::max(block->computed, positions);
  queue_if_kept(part);
}

void Checkpoints::drop_unneeded(Page* page) {
  for (Part* part : {&page->recent, &page->state}) {
    if (!part->is_needed()) drop(*part);
  }
}

void Checkpoints::drop(Part& part) {
  for (const auto& block : part.blocks) {
    pool_->drop_kv(block.get());
    pool_->release_record(block.get());
  }
  part.blocks.clear();
}

}  // namespace reasoning_core
