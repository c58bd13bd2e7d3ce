#include "backend/cuda/launch_queue.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/tune.h"
#include "base/numeric.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kDefaultSharedBytes = 48 << 10;
constexpr std::size_t kGraphsKept = 64;

// Calls `use` with the launch converted to cudaKernelNodeParams. The parameters need to be valid
// only during that call, because the CUDA runtime copies the arguments.
template <class Use>
void with_parameters(Launch& launch, const Use& use) {
  void* arguments[] = {launch.arguments.data()};
  cudaKernelNodeParams parameters{};
  parameters.func = const_cast<void*>(launch.kernel);
  parameters.gridDim = dim3(launch.blocks);
  parameters.blockDim = dim3(launch.threads);
  parameters.sharedMemBytes = launch.shared_bytes;
  parameters.kernelParams = arguments;
  use(parameters);
}

// With `overlaps`, the second kernel may start as soon as the first allows it.
void add_edge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to, bool overlaps) {
  cudaGraphEdgeData edge{};
  if (overlaps) {
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
  }
  check(add_graph_edges(graph, &from, &to, &edge, 1), "ordering a graph's kernels");
}

}  // namespace

// Spare rows cost next to nothing while a step waits for the weights, and so ranges start wide.
int LaunchQueue::end_of_range(int rows) {
  if (rows == 0 || rows > 64) return round_up(rows, 32);
  return static_cast<int>(std::bit_ceil<unsigned>(rows));
}

// The limit belongs to the process. Any value but the GPU's own might lower it for another model.
void LaunchQueue::allow_shared_memory(const Launch& launch) {
  if (launch.shared_bytes <= kDefaultSharedBytes || allowed_.contains(launch.kernel)) return;
  check(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             most_shared_bytes_),
        "giving a kernel its shared memory");
  allowed_.insert(launch.kernel);
}

void LaunchQueue::launch_each() {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  for (Launch& launch : pending_) {
    allow_shared_memory(launch);
    with_parameters(launch, [&](const cudaKernelNodeParams& call) {
      const cudaLaunchConfig_t config{
          call.gridDim,   call.blockDim, call.sharedMemBytes,
          stream_->get(), &overlap,      overlaps_ && tune("pdl", 1) ? 1U : 0U};
      check(cudaLaunchKernelExC(&config, call.func, call.kernelParams), "launching a kernel");
    });
  }
  pending_.clear();
}

void LaunchQueue::launch_as_graph() {
  if (pending_.empty()) return;
  const auto found = std::ranges::find_if(graphs_, [&](const Graph& graph) {
    return graph.range == range_ + 10000 * tune("pdl", 1) &&
           std::ranges::equal(graph.launches, pending_, {}, &Launch::kernel, &Launch::kernel);
  });
  if (found == graphs_.end()) {
    graphs_.push_front(build_graph());
    if (graphs_.size() > kGraphsKept) graphs_.pop_back();
  } else {
    graphs_.splice(graphs_.begin(), graphs_, found);
    update(graphs_.front());
  }
  check(cudaGraphLaunch(graphs_.front().runnable.get(), stream_->get()), "launching a graph");
  pending_.clear();
}

LaunchQueue::Graph LaunchQueue::build_graph() {
  Graph graph;
  graph.range = range_ + 10000 * tune("pdl", 1);
  graph.launches = pending_;
  cudaGraph_t source = nullptr;
  check(cudaGraphCreate(&source, 0), "making a graph");
  graph.source.reset(source);
  for (Launch& launch : graph.launches) {
    allow_shared_memory(launch);
    with_parameters(launch, [&](const cudaKernelNodeParams& call) {
      cudaGraphNode_t node = nullptr;
      check(cudaGraphAddKernelNode(&node, source, nullptr, 0, &call), "adding a kernel to a graph");
      if (!graph.nodes.empty())
        add_edge(source, graph.nodes.back(), node, overlaps_ && tune("pdl", 1));
      graph.nodes.push_back(node);
    });
  }
  cudaGraphExec_t runnable = nullptr;
  check(cudaGraphInstantiateWithFlags(&runnable, source, 0), "instantiating a graph");
  graph.runnable.reset(runnable);
  return graph;
}

void LaunchQueue::update(Graph& graph) {
  for (std::size_t i = 0; i < pending_.size(); ++i) {
    if (graph.launches[i] == pending_[i]) continue;
    allow_shared_memory(pending_[i]);
    with_parameters(pending_[i], [&](const cudaKernelNodeParams& call) {
      check(cudaGraphExecKernelNodeSetParams(graph.runnable.get(), graph.nodes[i], &call),
            "updating a graph");
    });
    graph.launches[i] = pending_[i];
  }
}

}  // namespace reasoning_core::cuda
