#include "backend/cuda/launch_queue.h"

#include <algorithm>

namespace reasoning_core::cuda {
namespace {

constexpr int kDefaultSharedBytes = 48 << 10;
constexpr std::size_t kGraphsKept = 16;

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

}  // namespace

void LaunchQueue::allow_shared_memory(const Launch& launch) {
  if (launch.shared_bytes <= kDefaultSharedBytes) return;
  if (launch.shared_bytes <= allowed_[launch.kernel]) return;
  check(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             launch.shared_bytes),
        "giving a kernel its shared memory");
  allowed_[launch.kernel] = launch.shared_bytes;
}

void LaunchQueue::launch_each() {
  for (Launch& launch : pending_) {
    allow_shared_memory(launch);
    with_parameters(launch, [&](const cudaKernelNodeParams& call) {
      check(cudaLaunchKernel(call.func, call.gridDim, call.blockDim, call.kernelParams,
                             call.sharedMemBytes, stream_->get()),
            "launching a kernel");
    });
  }
  pending_.clear();
}

void LaunchQueue::launch_as_graph() {
  if (pending_.empty()) return;
  const auto found = std::ranges::find_if(graphs_, [&](const Graph& graph) {
    return std::ranges::equal(graph.launches, pending_, {}, &Launch::kernel, &Launch::kernel);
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
  graph.launches = pending_;
  cudaGraph_t source = nullptr;
  check(cudaGraphCreate(&source, 0), "making a graph");
  graph.source.reset(source);
  for (Launch& launch : graph.launches) {
    allow_shared_memory(launch);
    with_parameters(launch, [&](const cudaKernelNodeParams& call) {
      const cudaGraphNode_t* previous = graph.nodes.empty() ? nullptr : &graph.nodes.back();
      cudaGraphNode_t node = nullptr;
      check(cudaGraphAddKernelNode(&node, source, previous, previous ? 1 : 0, &call),
            "adding a kernel to a graph");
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
    with_parameters(pending_[i], [&](const cudaKernelNodeParams& call) {
      check(cudaGraphExecKernelNodeSetParams(graph.runnable.get(), graph.nodes[i], &call),
            "updating a graph");
    });
    graph.launches[i] = pending_[i];
  }
}

}  // namespace reasoning_core::cuda
