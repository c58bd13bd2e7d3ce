#pragma once

#include <list>
#include <vector>

#include "backend/cuda/launch.h"
#include "backend/cuda/runtime.h"

namespace reasoning_core::cuda {

// Collects a step's launches, and makes them one by one or as a CUDA graph.
//
// A graph is kept for a sequence of kernels. Before it runs, every node whose grid or arguments
// differ is updated, so it can never run with stale ones, and one serves any batch size or depth.
class LaunchQueue {
 public:
  explicit LaunchQueue(const Stream& stream) : stream_(&stream) {}

  void add(const Launch& launch) { pending_.push_back(launch); }
  void clear() { pending_.clear(); }
  // Both empty the queue.
  void launch_each();
  void launch_as_graph();

 private:
  struct Graph {
    std::vector<Launch> launches;
    std::vector<cudaGraphNode_t> nodes;  // [launches]
    Owned<cudaGraph_t, cudaGraphDestroy> source;
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> runnable;
  };

  void allow_shared_memory(const Launch& launch);
  Graph build_graph();
  void update(Graph& graph);

  const Stream* stream_;
  std::vector<Launch> pending_;
  std::vector<const void*> allowed_;  // Kernels that may use more shared memory than the default.
  std::list<Graph> graphs_;           // The most recently used first.
};

}  // namespace reasoning_core::cuda
