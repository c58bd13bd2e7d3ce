#pragma once

#include <limits>
#include <span>
#include <vector>

#include "backend/step.h"

namespace reasoning_core {

// Positions are cut into spans at fixed offsets. A query goes through a span page by page, and its
// spans are folded in order, so its arithmetic does not depend on the queries beside it.
constexpr int kSpanPages = 8;
constexpr int kSpanTokens = kSpanPages * kPageTokens;

constexpr int kNoWindow = 1 << 30;

// What the queries of some layers see.
struct AttentionView {
  // A query sees this many positions, its own included.
  int window = kNoWindow;
  // If this is set, the layers' KV is in the pages' recent parts.
  bool in_recent = false;

  bool operator==(const AttentionView&) const = default;
};

// Returns the first span that the query at this position sees anything of.
constexpr int first_span_of(int position, int window) {
  return position < window ? 0 : (position - window + 1) / kSpanTokens;
}

// The plan says which queries read which pages together. It is made once a step for each view,
// and run for every layer that has that view.
//
// Rows are put in depth-first order of the page forest. Then the rows that see a page are a range,
// at every level of the tree, and the page is read once for all of them.
class AttentionPlan {
 public:
  struct Query {
    int row;
    int position;
  };
  // A visit takes the queries [begin, end) through one page. With a window, some of them may see
  // nothing of it.
  struct Visit {
    // For a view of the recent parts, this is an entry of Step::part_slots instead.
    Slot slot;
    int first_position;
    // This many of the page's first positions are written, and no query sees more.
    int positions;
    int begin, end;
  };
  // A task takes the queries [begin, end) through one span. Each query's tasks are in the order of
  // their spans, and those before its first span do not count.
  struct Task {
    int span;
    int begin, end;
    int first_visit, end_visit;
  };

  // A task has at most `task_rows` queries. That changes which go together, and no result.
  void build(std::span<const StepPage> pages, std::span<const Row> rows, int task_rows,
             AttentionView own_view = {});

  AttentionView view;
  std::vector<Query> queries;
  std::vector<Visit> visits;
  std::vector<Task> tasks;

 private:
  // This describes a page together with all the pages below it.
  struct Subtree {
    int depth = 0;
    // The subtree has this many rows, which lie between these two positions.
    int rows = 0;
    int first_position = std::numeric_limits<int>::max();
    int last_position = 0;
    // The rows' range in `queries` starts at `begin`, and `next` is its first place that is free.
    int begin = 0;
    int next = 0;
    // The page's span starts at the page `span_root`. The pages of one span root form a list, with
    // parents first, and the root knows the list's last page.
    int span_root = 0;
    int next_in_span = -1;
    int last_in_span = 0;
  };

  void order_queries(std::span<const StepPage> pages, std::span<const Row> rows);
  Visit visit_of(const StepPage& page, const Subtree& subtree, int begin, int end) const;
  void add_tasks(std::span<const StepPage> pages, int span_root, int begin, int end);

  std::vector<Subtree> subtrees_;  // [pages]
};

}  // namespace reasoning_core
