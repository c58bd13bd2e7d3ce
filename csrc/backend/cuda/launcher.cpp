#include "backend/cuda/launcher.h"

#include <algorithm>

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

void Launcher::meet() {
  for (LaunchQueue* queue : queues_) queue->phase_ends_.push_back(count_of(queue->launches_));
}

void Launcher::submit() {
  const auto is_empty = [](const LaunchQueue* queue) { return queue->launches_.empty(); };
  if (std::ranges::all_of(queues_, is_empty)) return;
  const CurrentGpu current(queues_.front()->gpu_.ordinal);
  meet();
  queues_.front()->fills_graph() ? launch_as_graph() : launch_each();
  for (LaunchQueue* queue : queues_) queue->start();
}

// Makes the queue's GPU the current one, and returns the queue's launches between two meetings.
std::span<Launch> Launcher::start_phase(LaunchQueue& queue, int phase) {
  choose_gpu(queue.gpu_.ordinal);
  const int first = phase == 0 ? 0 : queue.phase_ends_[phase - 1];
  const auto launches = std::span(queue.launches_).subspan(first, queue.phase_ends_[phase] - first);
  for (const Launch& launch : launches) allow_shared_memory(queue, launch);
  return launches;
}

// The limit belongs to the process. Any value but the GPU's own might lower it for another model.
void Launcher::allow_shared_memory(LaunchQueue& queue, const Launch& launch) {
  if (launch.shared_bytes <= kDefaultSharedBytes || queue.allowed_.contains(launch.kernel)) return;
  check(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             queue.gpu_.shared_bytes),
        "giving a kernel its shared memory");
  queue.allowed_.insert(launch.kernel);
}

// Makes the waiters' streams wait for all that the other streams have so far.
void Launcher::wait_for_all(std::span<LaunchQueue* const> waiters) {
  if (queues_.size() == 1) return;
  for (LaunchQueue* queue : queues_) {
    choose_gpu(queue->gpu_.ordinal);
    queue->reached_.record(*queue->stream_);
  }
  for (LaunchQueue* waiter : waiters) {
    for (LaunchQueue* other : queues_) {
      if (other == waiter) continue;
      check(cudaStreamWaitEvent(waiter->stream_->get(), other->reached_.get()),
            "ordering the GPUs");
    }
  }
}

void Launcher::launch_each() {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  for (int phase = 0; phase < phases(); ++phase) {
    for (LaunchQueue* queue : queues_) {
      // The first kernel of a phase waits for more than the kernel before it.
      bool overlaps = false;
      for (Launch& launch : start_phase(*queue, phase)) {
        with_parameters(launch, [&](const cudaKernelNodeParams& call) {
          const cudaLaunchConfig_t config{call.gridDim,          call.blockDim, call.sharedMemBytes,
                                          queue->stream_->get(), &overlap,      overlaps ? 1U : 0U};
          check(cudaLaunchKernelExC(&config, call.func, call.kernelParams), "launching a kernel");
        });
        overlaps = queue->gpu_.is_hopper();
      }
    }
    wait_for_all(queues_);
  }
}

void Launcher::launch_as_graph() {
  const auto found =
      std::ranges::find_if(graphs_, [&](const Graph& graph) { return has_kernels_of(graph); });
  if (found == graphs_.end()) {
    graphs_.push_front(build_graph());
    if (graphs_.size() > kGraphsKept) graphs_.pop_back();
  } else {
    graphs_.splice(graphs_.begin(), graphs_, found);
    update(graphs_.front());
  }
  // The graph goes into the first stream, and needs the uploads in all of them.
  wait_for_all(std::span(queues_).first(1));
  choose_gpu(queues_.front()->gpu_.ordinal);
  check(cudaGraphLaunch(graphs_.front().runnable.get(), queues_.front()->stream_->get()),
        "launching a graph");
}

bool Launcher::has_kernels_of(const Graph& graph) const {
  if (graph.range != queues_.front()->range_) return false;
  for (std::size_t i = 0; i < queues_.size(); ++i) {
    if (graph.phase_ends[i] != queues_[i]->phase_ends_ ||
        !std::ranges::equal(graph.launches[i], queues_[i]->launches_, {}, &Launch::kernel,
                            &Launch::kernel))
      return false;
  }
  return true;
}

Launcher::Graph Launcher::build_graph() {
  Graph graph;
  graph.range = queues_.front()->range_;
  for (const LaunchQueue* queue : queues_) {
    graph.launches.push_back(queue->launches_);
    graph.phase_ends.push_back(queue->phase_ends_);
  }
  graph.nodes.resize(queues_.size());
  cudaGraph_t source = nullptr;
  check(cudaGraphCreate(&source, 0), "making a graph");
  graph.source.reset(source);
  for (int phase = 0; phase < phases(); ++phase) add_phase(graph, phase);
  cudaGraphExec_t runnable = nullptr;
  choose_gpu(queues_.front()->gpu_.ordinal);
  check(cudaGraphInstantiateWithFlags(&runnable, source, 0), "instantiating a graph");
  graph.runnable.reset(runnable);
  return graph;
}

// A node runs on the GPU that was current when it was added.
void Launcher::add_phase(Graph& graph, int phase) {
  std::vector<cudaGraphNode_t> earlier;
  for (const auto& nodes : graph.nodes) {
    if (!nodes.empty()) earlier.push_back(nodes.back());
  }
  for (std::size_t i = 0; i < queues_.size(); ++i) {
    cudaGraphNode_t previous = nullptr;
    for (Launch& launch : start_phase(*queues_[i], phase)) {
      cudaGraphNode_t node = nullptr;
      with_parameters(launch, [&](const cudaKernelNodeParams& call) {
        check(cudaGraphAddKernelNode(&node, graph.source.get(), earlier.data(),
                                     previous ? 0 : earlier.size(), &call),
              "adding a kernel to a graph");
      });
      if (previous) add_edge(graph.source.get(), previous, node, queues_[i]->gpu_.is_hopper());
      graph.nodes[i].push_back(previous = node);
    }
  }
}

void Launcher::update(Graph& graph) {
  for (std::size_t i = 0; i < queues_.size(); ++i) {
    LaunchQueue& queue = *queues_[i];
    for (std::size_t node = 0; node < queue.launches_.size(); ++node) {
      Launch& launch = queue.launches_[node];
      if (graph.launches[i][node] == launch) continue;
      choose_gpu(queue.gpu_.ordinal);
      allow_shared_memory(queue, launch);
      with_parameters(launch, [&](const cudaKernelNodeParams& call) {
        check(cudaGraphExecKernelNodeSetParams(graph.runnable.get(), graph.nodes[i][node], &call),
              "updating a graph");
      });
      graph.launches[i][node] = launch;
    }
  }
}

}  // namespace reasoning_core::cuda
