#pragma once

#include <list>
#include <map>
#include <vector>

#include "backend/cuda/launch.h"
#include "backend/cuda/runtime.h"

namespace reasoning_core::cuda {

// A LaunchQueue collects the kernel launches of one forward pass, and submits them to a stream
// either one by one or as a CUDA graph.
//
// Graphs are cached by their sequence of kernels. Before a cached graph runs, every node whose grid
// or arguments have changed is updated. So a graph never runs with stale arguments, and one graph
// serves any batch size or context length that uses the same kernels.
class LaunchQueue {
 public:
  explicit LaunchQueue(const Stream& stream) : stream_(&stream) {}

  void add(const Launch& launch) { pending_.push_back(launch); }
  void clear() { pending_.clear(); }
  // launch_each() and launch_as_graph() both submit the queued launches in order, and empty the
  // queue.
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
  // These kernels have been allowed so much shared memory, which is more than the default limit.
  std::map<const void*, int> allowed_;
  // The cached graphs are ordered with the most recently used first.
  std::list<Graph> graphs_;
};

}  // namespace reasoning_core::cuda
