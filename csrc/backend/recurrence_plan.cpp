#include "backend/recurrence_plan.h"

#include <algorithm>
#include <utility>

#include "base/numeric.h"

namespace reasoning_core {

void RecurrencePlan::build(const Step& step, std::span<const int> place) {
  chunks.clear();
  by_page_.assign(step.pages.size(), kNone);
  const auto add_row = [&](int row, int page, bool is_own) {
    const int offset = step.rows[row].position % kPageTokens;
    Chunk& chunk = chunks[chunk_of(step, page)];
    chunk.rows[offset] = place[row];
    chunk.own_rows |= (is_own ? 1U : 0U) << offset;
    chunk.length = std::max(chunk.length, offset + 1);
  };
  for (int row = 0; row < count_of(step.rows); ++row) add_row(row, step.rows[row].page, true);
  for (const RecentMirror& mirror : step.recent_mirrors) add_row(mirror.row, mirror.page, false);

  // Children come after their parents, so this finds each page that has to be folded in time.
  for (int page = count_of(step.pages) - 1; page >= 0; --page) {
    const int parent = step.pages[page].parent;
    if (by_page_[page] == kNone || parent < 0) continue;
    if (step.pages[parent].state != kNoPart && !step.pages[parent].writes_state) {
      chunks[by_page_[page]].state_before = step.pages[parent].state;
      continue;
    }
    const int previous = chunk_of(step, parent);
    chunks[by_page_[page]].previous = previous;
    chunks[previous].length = kPageTokens;
  }

  links.clear();
  chains.clear();
  is_continued_.assign(chunks.size(), 0);
  is_written_.assign(chunks.size(), 0);
  for (const Chunk& chunk : chunks) {
    if (chunk.previous != kNone) is_continued_[chunk.previous] = 1;
  }
  for (int chunk = 0; chunk < count_of(chunks); ++chunk) {
    if (is_continued_[chunk] == 0) add_chain(chunk);
  }
}

int RecurrencePlan::chunk_of(const Step& step, int page) {
  if (by_page_[page] != kNone) return by_page_[page];
  const StepPage& own = step.pages[page];
  Chunk& chunk = chunks.emplace_back(Chunk{.rows = {},
                                           .own_rows = 0,
                                           .length = 0,
                                           .recorded = own.recent == kNoPart ? 0 : own.recorded,
                                           .records = own.recent,
                                           .state_before = kNoPart,
                                           .state_after = own.writes_state ? own.state : kNoPart,
                                           .previous = kNone});
  std::ranges::fill(chunk.rows, kNone);
  return by_page_[page] = count_of(chunks) - 1;
}

void RecurrencePlan::add_chain(int last_chunk) {
  const int first = count_of(links);
  int written = 0;
  for (int chunk = last_chunk; chunk != kNone; chunk = chunks[chunk].previous) {
    links.push_back(chunk);
    written += std::exchange(is_written_[chunk], 1) == 0 ? 1 : 0;
  }
  std::reverse(links.begin() + first, links.end());
  chains.push_back({first, count_of(links) - written, count_of(links)});
}

}  // namespace reasoning_core
