#include "backend/attention_plan.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core {

void AttentionPlan::build(std::span<const StepPage> pages, std::span<const Row> rows, int task_rows,
                          AttentionView own_view) {
  view = own_view;
  order_queries(pages, rows);
  for (int page = 0; page < count_of(pages); ++page) {
    Subtree& subtree = subtrees_[page];
    const bool starts_span = subtree.depth % kSpanPages == 0;
    subtree.span_root = starts_span ? page : subtrees_[pages[page].parent].span_root;
    Subtree& root = subtrees_[subtree.span_root];
    if (!starts_span) subtrees_[root.last_in_span].next_in_span = page;
    root.last_in_span = page;
  }
  visits.clear();
  tasks.clear();
  for (int page = 0; page < count_of(pages); ++page) {
    const Subtree& subtree = subtrees_[page];
    const int span_end = (subtree.depth + kSpanPages) * kPageTokens;
    if (subtree.span_root != page || subtree.first_position - view.window + 1 >= span_end) continue;
    const int parts = ceil_div(subtree.rows, task_rows);
    for (int part = 0; part < parts; ++part) {
      add_tasks(pages, page, subtree.begin + subtree.rows * part / parts,
                subtree.begin + subtree.rows * (part + 1) / parts);
    }
  }
}

// Puts the rows into `queries` in depth-first order of the page forest. A page's range of queries
// starts with the ranges of its children, and ends with the page's own rows.
void AttentionPlan::order_queries(std::span<const StepPage> pages, std::span<const Row> rows) {
  subtrees_.assign(pages.size(), {});
  const auto count_in = [&](int page, int count, int first_position, int last_position) {
    subtrees_[page].first_position = std::min(subtrees_[page].first_position, first_position);
    subtrees_[page].rows += count;
    subtrees_[page].last_position = std::max(subtrees_[page].last_position, last_position);
  };
  for (const Row& row : rows) count_in(row.page, 1, row.position, row.position);
  for (int page = count_of(pages) - 1; page >= 0; --page) {
    if (pages[page].parent < 0) continue;
    count_in(pages[page].parent, subtrees_[page].rows, subtrees_[page].first_position,
             subtrees_[page].last_position);
  }
  Subtree forest{.depth = -1};
  for (int page = 0; page < count_of(pages); ++page) {
    Subtree& parent = pages[page].parent >= 0 ? subtrees_[pages[page].parent] : forest;
    Subtree& subtree = subtrees_[page];
    subtree.depth = parent.depth + 1;
    subtree.begin = subtree.next = parent.next;
    parent.next += subtree.rows;
  }
  queries.resize(rows.size());
  for (int row = 0; row < count_of(rows); ++row) {
    queries[subtrees_[rows[row].page].next++] = {row, rows[row].position};
  }
}

// Returns the page's visit by those of the queries [begin, end) that lie below it. Queries at
// either end of that range are left out if their windows have passed the page.
AttentionPlan::Visit AttentionPlan::visit_of(const StepPage& page, const Subtree& subtree,
                                             int begin, int end) const {
  const int first_position = subtree.depth * kPageTokens;
  const auto has_passed = [&](int query) {
    return queries[query].position - view.window + 1 >= first_position + kPageTokens;
  };
  begin = std::max(begin, subtree.begin);
  end = std::min(end, subtree.begin + subtree.rows);
  while (begin < end && has_passed(begin)) ++begin;
  while (begin < end && has_passed(end - 1)) --end;
  return {view.in_recent ? page.recent : page.slot, first_position,
          std::min(kPageTokens, subtree.last_position + 1 - first_position), begin, end};
}

// Adds the tasks that take the queries [begin, end) through the span that starts at `span_root`.
void AttentionPlan::add_tasks(std::span<const StepPage> pages, int span_root, int begin, int end) {
  const int first_visit = count_of(visits);
  for (int page = span_root; page >= 0; page = subtrees_[page].next_in_span) {
    const Visit visit = visit_of(pages[page], subtrees_[page], begin, end);
    if (visit.begin < visit.end) visits.push_back(visit);
  }
  if (count_of(visits) == first_visit) return;
  tasks.push_back(
      {subtrees_[span_root].depth / kSpanPages, begin, end, first_visit, count_of(visits)});
}

}  // namespace reasoning_core
