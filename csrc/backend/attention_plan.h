#pragma once

#include <limits>
#include <span>
#include <vector>

#include "backend/step.h"

namespace reasoning_core {

// Positions are cut into spans at fixed offsets. A query goes through a span page by page, and its
// spans are folded in order, so its arithmetic does not depend on the queries beside it.
constexpr int kSpanPages = 8;

// The most that one task gets. They change which queries go together, and so no result.
struct TaskLimits {
  int rows;
  int visits = std::numeric_limits<int>::max();  // At least kSpanPages.
};

// Which queries read which pages together. It is made once a step and run for every layer.
//
// Rows are put in depth-first order of the page forest. Then the rows that see a page are a range,
// at every level of the tree, and the page is read once for all of them.
class AttentionPlan {
 public:
  struct Query {
    int row;
    int position;
  };
  // One page, for queries [begin, end).
  struct Visit {
    Slot slot;
    int first_position;
    int positions;  // So many of its first positions are written, and no query sees more.
    int begin, end;
  };
  // One span, for queries [begin, end). Each query's tasks are in the order of their spans.
  struct Task {
    int span;
    int begin, end;
    int first_visit, end_visit;
  };

  void build(std::span<const StepPage> pages, std::span<const Row> rows, TaskLimits limits);

  std::vector<Query> queries;
  std::vector<Visit> visits;
  std::vector<Task> tasks;

 private:
  struct Subtree {
    int depth = 0;
    int rows = 0;           // On this page and below it.
    int last_position = 0;  // Of those rows.
    int begin = 0;          // In `queries`.
    int next = 0;           // The first place in its range that is not taken yet.
    int span_root = 0;
    int next_in_span = -1;  // A list of the pages under one span_root, parents first.
    int last_in_span = 0;
  };

  void order_queries(std::span<const StepPage> pages, std::span<const Row> rows);
  void add_tasks(std::span<const StepPage> pages, int span_root, int begin, int end,
                 int most_visits);

  std::vector<Subtree> subtrees_;  // [pages]
};

}  // namespace reasoning_core
