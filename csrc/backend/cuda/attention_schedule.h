#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/attention_plan.h"
#include "backend/cuda/kernels.h"

namespace reasoning_core::cuda {

// A schedule deals an AttentionPlan out to the GPU's blocks. None of its choices changes a result.
//
// The queries are cut into tiles, each of which a block can take through a page together. Where the
// step has enough other work, one task takes a tile through all of its spans and folds them itself.
// Otherwise the spans are shared out among tasks, and their results wait in memory for fold_kernel.
// A wave is as many tiles as that memory has room for.
class AttentionSchedule {
 public:
  struct Limits {
    // These two have an entry for each TaskKind: a task's most rows, and how many tasks run at
    // once. A model that cannot use the second kind gives it no more rows than the first.
    std::array<int, kTaskKinds> rows, at_once;
    // A wave may leave so many results, unless a single row has more spans.
    int results;
    // This says whether a block can fold spans.
    bool folds;
  };

  struct Wave {
    std::array<std::vector<ScheduledTask>, kTaskKinds> tasks;
    std::vector<ScheduledQuery> to_fold;
    int results = 0;
  };

  // The plan must have been made without limits, so that it has one task for each span of the tree.
  void build(const AttentionPlan& plan, const Limits& limits);

  std::vector<ScheduledQuery> queries;
  std::vector<ScheduledVisit> visits;
  std::vector<Wave> waves;

 private:
  // A piece takes the queries [begin, end) of one tile through one span, with some of found_.
  struct Piece {
    int begin, end, span;
    int first_visit, end_visit;
  };
  struct Tile {
    int begin, end;
    std::vector<Piece> pieces{};
    int visits = 0;
    bool is_whole = false;
  };

  int spans_of(int query) const;
  TaskKind kind_of(int rows) const;
  void cut_tiles();
  void find_pieces();
  void add_pieces(const AttentionPlan::Task& source, int begin, int end, Tile& tile);
  void choose_whole_tiles(TaskKind kind);
  void add_to_wave(const Tile& tile);
  static Tile part_of(const Tile& tile, int begin, int end);
  void close_wave();
  void add_chains(std::vector<Piece>& pieces, TaskKind kind);
  ScheduledTask task_of(std::span<const Piece> pieces, int begin, int end);

  const AttentionPlan* plan_ = nullptr;
  Limits limits_{};
  std::vector<Tile> tiles_;
  std::vector<AttentionPlan::Visit> found_;
  // These are the pieces of the last wave that have no task yet.
  std::array<std::vector<Piece>, kTaskKinds> loose_;
};

}  // namespace reasoning_core::cuda
