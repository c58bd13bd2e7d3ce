#pragma once

#include "cache/page_pool.h"
#include "cache/part_sizes.h"

namespace reasoning_core {

// Keeps the accounts of the pages' parts, for the RadixTree.
//
// A page's "checkpoint" is what a row at the page's first position reads apart from KV: the state
// of the page before, and the recent parts of the pages within the window. A run can start at any
// page that has its checkpoint. To reach another page, it replays the tokens from such a one.
//
// A part stays for as long as a cursor could go on from it, or if it was marked to be kept.
// Otherwise its slots are freed at once.
class Checkpoints {
 public:
  Checkpoints(PagePool& pool, PartSizes sizes) : pool_(&pool), sizes_(sizes) {}

  const PartSizes& sizes() const { return sizes_; }

  // Calls `visit` with each part of the page's checkpoint, and with the page that owns that part.
  template <class Visit>
  void for_each_part(const Page* page, const Visit& visit) const {
    if (page->index < 1) return;
    Page* above = page->parent;
    if (sizes_.state_slots > 0) visit(above, above->state);
    for (int left = sizes_.window_pages; left > 0 && !above->is_root(); --left) {
      visit(above, above->recent);
      above = above->parent;
    }
  }

  // Returns the nearest page, from `page` upwards, for whose checkpoint `has(owner, part)` accepts
  // every part. A path's first page needs none.
  template <class Has>
  Page* nearest(Page* page, const Has& has) const {
    while (page->index > 0) {
      Page* lacking = nullptr;
      Page* above = page->parent;
      for (int left = sizes_.window_pages; left > 0 && !above->is_root() && !lacking; --left) {
        if (!has(above, above->recent)) lacking = above;
        above = above->parent;
      }
      if (!lacking && (sizes_.state_slots == 0 || has(page->parent, page->parent->state))) break;
      page = lacking ? lacking : page->parent;
    }
    return page;
  }
  // This overload accepts only the parts that a step could read now.
  Page* nearest(Page* page) const;

  // Returns how many of the page's positions a step could read from the part now.
  int positions_in(const Page* page, const Part& part) const;
  int slots_of(const Page* page, const Part& part) const {
    return &part == &page->state ? sizes_.state_slots : sizes_.recent_slots;
  }
  // Returns one of the part's blocks, which is made if it does not exist yet.
  static Block* block_of(Page* page, Part& part, int index);

  // The RadixTree calls these with 1 or -1. The first is for each cursor that ends on the page, and
  // the others are for a run's anchor, which needs the page's own recent part too.
  void count_cursor(Page* page, int change);
  void count_anchor(Page* page, int change);
  void count_pin(Page* page, int change);

  // A run has ended on this page, and the next is likely to go on from there. So the page keeps its
  // records while a cursor ends on it, until this is called for another page or for null.
  void keep_last_records(Page* page);

  // Counts the slots that are set aside for runs to move on to a new page, if any part is pinned.
  int spare() const { return pinned_ > 0 ? sizes_.spare_slots() : 0; }
  // Counts the slots of the pinned parts, whether or not they have them yet, and the spare ones.
  int pinned() const { return pinned_ + spare(); }
  // Returns how much pinned() would grow if an anchor on this page were pinned.
  int slots_to_pin(const Page* page) const;
  // Counts the slots of an anchor's parts that have exactly so many pins.
  int slots_with_pins(const Page* page, int pins) const;

  // Marks the page's checkpoint to stay cached, and queues it for the disk and the remote store.
  void keep(Page* page);
  // Gives the part new slots, which the device must have free. The part then has no positions.
  void allocate(Page* page, Part& part);
  // Gives the part slots that have been filled elsewhere.
  void adopt(Page* page, Part& part, std::span<const Slot> slots);
  void mark_computed(Part& part, int positions);
  // Frees those of the page's two parts that nothing needs.
  void drop_unneeded(Page* page);
  void drop(Part& part);

 private:
  void change_count(Part& part, int& count, int change);
  void queue_if_kept(const Part& part);

  PagePool* pool_;
  PartSizes sizes_;
  int pinned_ = 0;
  Page* last_records_ = nullptr;
};

}  // namespace reasoning_core
