#pragma once

#include <algorithm>
#include <bit>
#include <set>
#include <vector>

#include "backend/cuda/gpu.h"
#include "backend/cuda/launch.h"
#include "backend/cuda/runtime.h"
#include "base/numeric.h"

namespace reasoning_core::cuda {

// A LaunchQueue collects one GPU's kernel launches for a forward pass, which a Launcher submits.
class LaunchQueue {
 public:
  LaunchQueue(const Stream& stream, Gpu gpu) : stream_(&stream), gpu_(std::move(gpu)) {}

  // Returns the largest batch that shares a graph with one of `rows`. Spare rows cost next to
  // nothing while a step waits for the weights, and so the first ranges are wide.
  static int end_of_range(int rows) {
    if (rows == 0 || rows > 64) return round_up(rows, 32);
    return static_cast<int>(std::bit_ceil<unsigned>(rows));
  }

  // Empties the queue. If there are `graph_rows`, what follows is for the graph of such a batch.
  void start(int graph_rows = 0) {
    launches_.clear();
    phase_ends_.clear();
    range_ = end_of_range(graph_rows);
  }
  bool fills_graph() const { return range_ > 0; }
  // Returns the number of rows to launch a kernel with, if it is to serve `rows`. That may be only
  // the last of a batch's stretches of logits, and must still be the same throughout a range.
  int cover(int rows) const {
    if (!fills_graph()) return rows;
    return range_ > 64 ? round_up(rows, 32) : std::max(range_, end_of_range(rows));
  }
  void add(const Launch& launch) { launches_.push_back(launch); }

 private:
  friend class Launcher;

  const Stream* stream_;
  Gpu gpu_;
  int range_ = 0;
  std::vector<Launch> launches_;
  // This has the number of launches before each meeting of the GPUs.
  std::vector<int> phase_ends_;
  // Other GPUs wait for this.
  Event reached_{Event::Use::kOrdering};
  // These kernels have been allowed more shared memory than the default limit.
  std::set<const void*> allowed_;
};

}  // namespace reasoning_core::cuda
