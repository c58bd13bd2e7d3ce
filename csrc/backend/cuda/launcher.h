#pragma once

#include <list>
#include <span>
#include <vector>

#include "backend/cuda/launch_queue.h"

namespace reasoning_core::cuda {

// A Launcher submits the queues of one or more GPUs, launch by launch or as one CUDA graph.
//
// Graphs are cached by their sequence of kernels and their range of batch sizes. Before a cached
// graph runs, any node whose grid or arguments have changed is updated, so none is ever stale. The
// GPU idles meanwhile, which is why the kernels take all that changes from step to step from Lists.
class Launcher {
 public:
  explicit Launcher(std::vector<LaunchQueue*> queues) : queues_(std::move(queues)) {}

  // What any queue gets from now on runs only after all that every queue has so far.
  void meet();
  // Empties the queues. Whatever follows in the first one's stream runs after all their launches.
  void submit();

 private:
  struct Graph {
    int range = 0;
    // These three have an entry for each queue.
    std::vector<std::vector<Launch>> launches;
    std::vector<std::vector<int>> phase_ends;
    std::vector<std::vector<cudaGraphNode_t>> nodes;
    Owned<cudaGraph_t, cudaGraphDestroy> source;
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> runnable;
  };

  static std::span<Launch> start_phase(LaunchQueue& queue, int phase);
  static void allow_shared_memory(LaunchQueue& queue, const Launch& launch);
  int phases() const { return count_of(queues_.front()->phase_ends_); }
  void wait_for_all(std::span<LaunchQueue* const> waiters);
  void launch_each();
  void launch_as_graph();
  bool has_kernels_of(const Graph& graph) const;
  Graph build_graph();
  void add_phase(Graph& graph, int phase);
  void update(Graph& graph);

  std::vector<LaunchQueue*> queues_;
  // The cached graphs are ordered with the most recently used first.
  std::list<Graph> graphs_;
};

}  // namespace reasoning_core::cuda
