#pragma once

#include <list>
#include <set>
#include <vector>

#include "backend/cuda/gpu.h"
#include "backend/cuda/launch.h"
#include "backend/cuda/runtime.h"

namespace reasoning_core::cuda {

// A LaunchQueue collects the kernel launches of one forward pass, and submits them to a stream
// either one by one or as a CUDA graph.
//
// Graphs are cached by their sequence of kernels and their range of batch sizes. Before a cached
// graph runs, any node whose grid or arguments have changed is updated, so none is ever stale. The
// GPU idles meanwhile, which is why the kernels take all that changes from step to step from Lists.
class LaunchQueue {
 public:
  LaunchQueue(const Stream& stream, const Gpu& gpu)
      : stream_(&stream), overlaps_(gpu.overlaps_kernels()), most_shared_bytes_(gpu.shared_bytes) {}

  // Returns the largest batch that shares a graph with one of `rows`.
  static int end_of_range(int rows);

  // Empties the queue. If there are `graph_rows`, what follows is for the graph of such a batch.
  void start(int graph_rows = 0) {
    pending_.clear();
    range_ = end_of_range(graph_rows);
  }
  bool fills_graph() const { return range_ > 0; }
  // Returns the number of rows to launch a kernel with, if it is to serve `rows`.
  int cover(int rows) const { return fills_graph() ? end_of_range(rows) : rows; }
  void add(const Launch& launch) { pending_.push_back(launch); }
  // Submits the queued launches in order, and empties the queue.
  void submit() { fills_graph() ? launch_as_graph() : launch_each(); }

 private:
  struct Graph {
    int range = 0;
    std::vector<Launch> launches;
    std::vector<cudaGraphNode_t> nodes;  // [launches]
    Owned<cudaGraph_t, cudaGraphDestroy> source;
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> runnable;
  };

  void launch_each();
  void launch_as_graph();
  void allow_shared_memory(const Launch& launch);
  Graph build_graph();
  void update(Graph& graph);

  const Stream* stream_;
  bool overlaps_;
  int most_shared_bytes_;
  int range_ = 0;
  std::vector<Launch> pending_;
  // These kernels have been allowed more shared memory than the default limit.
  std::set<const void*> allowed_;
  // The cached graphs are ordered with the most recently used first.
  std::list<Graph> graphs_;
};

}  // namespace reasoning_core::cuda
