#pragma once

#include <algorithm>
#include <ranges>

#include "cache/page.h"

namespace reasoning_core {

// Says how many slots a page's parts take; see Part in cache/page.h. All three numbers are 0 for a
// model that has only full attention.
struct PartSizes {
  int recent_slots = 0;
  int state_slots = 0;
  // A row reads the recent parts of at most this many pages before its own.
  int window_pages = 0;

  bool any() const { return recent_slots > 0; }
  // A run that moves on to a new page needs that page's parts before it can give up the old ones.
  // The pool keeps this many slots for that, which the runs use in turn.
  int spare_slots() const { return recent_slots + state_slots; }
  // On average, runs / kPageTokens of a batch's runs start a new page in each step. These slots let
  // twice as many do so at once, so that a large batch does not queue for spare_slots().
  int further_spare_slots(int runs) const { return runs / (kPageTokens / 2) * spare_slots(); }

  // Returns how many slots a run pins if it shares none of its path's `pages`.
  int slots_for(int pages) const {
    return pages + std::min(pages, window_pages + 1) * recent_slots + (pages > 1 ? state_slots : 0);
  }

  // Returns the pages of the longest path that can run in a pool of so many slots.
  int most_pages_in(int slots) const {
    const auto fits = [&](int pages) { return slots_for(pages) + spare_slots() <= slots; };
    return *std::ranges::partition_point(std::views::iota(1, slots + 2), fits) - 1;
  }
};

}  // namespace reasoning_core
