#pragma once

#include <span>
#include <vector>

#include "backend/step.h"

namespace reasoning_core {

// Positions are cut into spans at fixed offsets. A query goes through a span page by page, and its
// spans are folded in order, so its arithmetic does not depend on the queries beside it.
constexpr int kSpanPages = 8;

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
    int begin, end;
  };
  // One span, for queries [begin, end). Each query's tasks are in the order of their spans.
  struct Task {
    int span;
    int begin, end;
    int first_visit, end_visit;
  };

  // No task gets more than `task_rows` rows.
  void build(std::span<const StepPage> pages, std::span<const Row> rows, int task_rows);

  std::vector<Query> queries;
  std::vector<Visit> visits;
  std::vector<Task> tasks;

 private:
  struct Subtree {
    int depth = 0;
    int rows = 0;   // On this page and below it.
    int begin = 0;  // In `queries`.
    int next = 0;   // The first place in its range that is not taken yet.
    int span_root = 0;
    int next_in_span = -1;  // A list of the pages under one span_root, parents first.
    int last_in_span = 0;
  };

  void order_queries(std::span<const StepPage> pages, std::span<const Row> rows);
  void add_task(std::span<const StepPage> pages, int span_root, int begin, int end);

  std::vector<Subtree> subtrees_;  // [pages]
};

}  // namespace reasoning_core
