// The part of cudart that the backend calls. What is legal but unwise, such as the default stream
// or a copy from pageable memory, is refused.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <vector>

#include "emulator/hopper.h"
#include "emulator/memory.h"
#include "emulator/state.h"
#include "emulator/streams.h"
#include "emulator/threads.h"

using namespace reasoning_core::emulator;

struct CUevent_st {
  int gpu = 0;
  std::shared_ptr<Mark> last;
};

// A launch, with its own copy of the arguments.
struct CUgraphNode_st {
  const Kernel* kernel;
  int blocks, threads, shared_bytes;
  std::vector<std::byte> arguments;
  std::vector<const CUgraphNode_st*> after;
  int gpu;
  bool overlaps = false;
};

struct CUgraph_st {
  std::list<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
  std::vector<const CUgraphNode_st*> sources;
  std::vector<CUgraphNode_st> nodes;  // [sources]
  std::vector<int> order;
};

namespace {

using Node = CUgraphNode_st;

std::mutex mutex;
std::map<std::pair<int, const void*>, int> shared_limits;  // [gpu, kernel]
// The first GPU of each pair may reach the second's memory.
std::set<std::pair<int, int>> peers;
int allocations_left = -1;
thread_local int current_gpu = 0;

Machine machine_from_environment() {
  Machine machine;
  if (const char* size = std::getenv("EMULATOR_MEMORY_MIB")) {
    machine.memory_bytes = std::stoull(size) << 20;
  }
  if (const char* gpus = std::getenv("EMULATOR_GPUS")) machine.gpus = std::stoi(gpus);
  if (const char* capability = std::getenv("EMULATOR_CAPABILITY"))
    machine.capability = std::stoi(capability);
  if (const char* gain = std::getenv("EMULATOR_MMA_GAIN")) machine.mma_gain = std::stof(gain);
  return machine;
}

// `body` says whether its arguments were valid.
template <class Body>
cudaError_t call(const Body& body) {
  const std::scoped_lock lock(mutex);
  if (state.machine.driver_version < CUDART_VERSION) return cudaErrorInsufficientDriver;
  if (state.machine.gpus == 0) return cudaErrorNoDevice;
  const bool valid = body();
  if (!state.fault.empty()) return cudaErrorLaunchFailure;
  return valid ? cudaSuccess : cudaErrorInvalidValue;
}

template <class Resource>
cudaError_t create(Resource** handle) {
  return call([&] {
    if (!state.fault.empty()) return false;
    *handle = new Resource();
    if constexpr (requires { (*handle)->gpu; }) (*handle)->gpu = current_gpu;
    ++state.counters.resources;
    return true;
  });
}

template <class Resource>
cudaError_t destroy(Resource* handle) {
  return call([&] {
    delete handle;
    --state.counters.resources;
    return true;
  });
}

cudaError_t allocate_in(Space space, void** start, std::size_t bytes) {
  bool fits = false;
  const cudaError_t status = call([&] {
    fits = allocations_left-- != 0 && state.fault.empty() &&
           (space == Space::kPinned ||
            device_bytes_in_use(current_gpu) + bytes <= state.machine.memory_bytes);
    if (!fits) return true;
    *start = allocate(space, bytes, current_gpu);
    ++state.counters.allocations;
    ++state.counters.resources;
    return true;
  });
  return status == cudaSuccess && !fits ? cudaErrorMemoryAllocation : status;
}

cudaError_t free_in(Space space, void* start) {
  return call([&] {
    wait_for_all_streams();
    --state.counters.resources;
    return release(space, start);
  });
}

bool enqueue(cudaStream_t stream, std::function<void()> work) {
  if (!stream) return false;
  stream->queue.push_back({[work = std::move(work)] {
                             if (state.fault.empty()) work();
                           },
                           {}});
  return true;
}

std::optional<Node> describe(const cudaKernelNodeParams& launch) {
  const auto limit = shared_limits.find({current_gpu, launch.func});
  const int most_shared = limit == shared_limits.end() ? 48 << 10 : limit->second;
  const dim3 grid = launch.gridDim;
  const dim3 block = launch.blockDim;
  const auto* kernel = static_cast<const Kernel*>(launch.func);
  const auto* arguments = static_cast<const std::byte*>(launch.kernelParams[0]);
  Node node{kernel,
            static_cast<int>(grid.x),
            static_cast<int>(block.x),
            static_cast<int>(launch.sharedMemBytes),
            {arguments, arguments + kernel->argument_bytes},
            {},
            current_gpu};
  if (node.blocks < 1 || node.threads < 1 || node.threads > kMostThreads ||
      node.threads % kLanes != 0 || grid.y * grid.z * block.y * block.z != 1 ||
      node.shared_bytes > most_shared) {
    return {};
  }
  return node;
}

// Any word of the arguments that looks like a pointer into another GPU's memory is taken for one.
bool can_run(const Node& node) {
  for (std::size_t at = 0; state.machine.gpus > 1 && at + sizeof(void*) <= node.arguments.size();
       at += sizeof(void*)) {
    const void* pointer = nullptr;
    std::memcpy(&pointer, &node.arguments[at], sizeof pointer);
    const int owner = gpu_at(pointer);
    if (owner >= 0 && owner != node.gpu && !peers.contains({node.gpu, owner}))
      state.report("illegal address: another GPU's memory, without peer access");
  }
  return !node.overlaps || state.machine.capability >= 90;
}

void run(const Node& node) {
  if (!state.machine.runs_kernels) return;
  run_kernel(*node.kernel, node.arguments.data(), node.blocks, node.threads, node.shared_bytes,
             node.overlaps);
}

CUresult encode_box_map(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                        const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                        const cuuint32_t* /*steps*/, CUtensorMapInterleave /*interleave*/,
                        CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                        CUtensorMapFloatOOBfill /*fill*/) {
  std::memset(map, 0, sizeof *map);
  auto& own = *reinterpret_cast<BoxMap*>(map);
  own.data = static_cast<const std::byte*>(data);
  own.row_bytes = strides[0];
  own.rows = static_cast<int>(sizes[1]);
  own.columns = static_cast<int>(sizes[0]);
  own.box_rows = static_cast<int>(box[1]);
  const bool valid = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && rank == 2 && box[0] == 64 &&
                     box[1] <= 256 && swizzle == CU_TENSOR_MAP_SWIZZLE_128B && strides[0] % 16 == 0;
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Returns an order that the dependencies allow, in which each GPU runs as far ahead as it can.
std::vector<int> schedule(const CUgraphExec_st& runnable) {
  std::vector<int> left(runnable.nodes.size());
  std::iota(left.begin(), left.end(), 0);
  std::set<const Node*> done;
  std::vector<int> order;
  while (!left.empty()) {
    std::vector<int> ready;
    std::ranges::copy_if(left, std::back_inserter(ready), [&](int index) {
      return std::ranges::all_of(runnable.sources[index]->after,
                                 [&](const Node* node) { return done.contains(node); });
    });
    std::ranges::shuffle(ready, state.random);
    const int next = std::ranges::max(ready, {}, [&](int index) {
      return !order.empty() && runnable.nodes[index].gpu == runnable.nodes[order.back()].gpu;
    });
    order.push_back(next);
    done.insert(runnable.sources[next]);
    std::erase(left, next);
  }
  return order;
}

}  // namespace

namespace reasoning_core::emulator {

State state{.machine = machine_from_environment(), .counters = {}, .fault = {}};

void install(const Machine& machine) {
  const std::scoped_lock lock(mutex);
  state.machine = machine;
  state.random.seed(machine.seed);
  state.fault.clear();
  allocations_left = -1;
  // Whatever is still loaded keeps what it was allowed.
  if (state.counters.resources > 0) return;
  shared_limits.clear();
  peers.clear();
}

Counters counters() {
  const std::scoped_lock lock(mutex);
  return state.counters;
}

void fail_allocation_after(int count) {
  const std::scoped_lock lock(mutex);
  allocations_left = count;
}

}  // namespace reasoning_core::emulator

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorLaunchFailure ? state.fault.c_str() : "invalid argument";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = state.machine.driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*found*/) {
  *function = reinterpret_cast<void*>(encode_box_map);
  return call([&] { return std::strcmp(name, "cuTensorMapEncodeTiled") == 0; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] { return (*count = state.machine.gpus) > 0; });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  return call([&] {
    *properties = {};
    std::strcpy(properties->name, "emulated GPU");
    properties->major = state.machine.capability / 10;
    properties->minor = state.machine.capability % 10;
    properties->multiProcessorCount = state.machine.multiprocessors;
    properties->sharedMemPerBlockOptin = most_shared_bytes(state.machine.capability);
    properties->totalGlobalMem = state.machine.memory_bytes;
    return gpu < state.machine.gpus;
  });
}

cudaError_t cudaGetDevice(int* gpu) {
  return call([&] { return (*gpu = current_gpu) >= 0; });
}

cudaError_t cudaSetDevice(int gpu) {
  return call([&] { return gpu < state.machine.gpus && (current_gpu = gpu) >= 0; });
}

cudaError_t cudaDeviceCanAccessPeer(int* possible, int gpu, int peer) {
  *possible = state.machine.has_peer_access ? 1 : 0;
  return call([&] { return gpu != peer; });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  bool is_new = false;
  const cudaError_t status = call([&] {
    is_new = peers.insert({current_gpu, peer}).second;
    return state.machine.has_peer_access;
  });
  return status == cudaSuccess && !is_new ? cudaErrorPeerAccessAlreadyEnabled : status;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    *total = state.machine.memory_bytes;
    *free = *total - device_bytes_in_use(current_gpu);
    return true;
  });
}

cudaError_t cudaMalloc(void** start, size_t bytes) {
  return allocate_in(Space::kDevice, start, bytes);
}
cudaError_t cudaMallocHost(void** start, size_t bytes) {
  return allocate_in(Space::kPinned, start, bytes);
}
cudaError_t cudaFree(void* start) { return free_in(Space::kDevice, start); }
cudaError_t cudaFreeHost(void* start) { return free_in(Space::kPinned, start); }

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned flags) {
  return call([&] {
    if (bytes > state.machine.pinnable_bytes) return false;
    adopt(start, bytes);
    ++state.counters.resources;
    return flags == (cudaHostRegisterMapped | cudaHostRegisterPortable);
  });
}

cudaError_t cudaHostUnregister(void* start) {
  return call([&] {
    --state.counters.resources;
    return forget(start);
  });
}

cudaError_t cudaHostGetDevicePointer(void** mapped, void* start, unsigned /*flags*/) {
  return call([&] { return lies_in(Space::kMapped, *mapped = start, 1); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return call([&] {
    const bool up = kind == cudaMemcpyHostToDevice;
    const bool down = kind == cudaMemcpyDeviceToHost;
    state.counters.uploads += up ? 1 : 0;
    state.counters.bytes_downloaded += down ? bytes : 0;
    const auto lies_on = [&](bool host, const void* start) {
      return host ? lies_in(Space::kPinned, start, bytes) || lies_in(Space::kMapped, start, bytes)
                  : lies_in(Space::kDevice, start, bytes);
    };
    if (!lies_on(down, to) || !lies_on(up, from)) return false;
    if (!stream || gpu_at(up ? to : from) != stream->gpu) return false;
    if (up) note_upload(to);
    return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  });
}

// Only copies to the host are made in this way, and their target need not be pinned.
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return call([&] {
    const bool valid = kind == cudaMemcpyDeviceToHost && lies_in(Space::kDevice, from, bytes);
    const DeviceAccess access;
    if (valid) std::memcpy(to, from, bytes);
    return valid;
  });
}

cudaError_t cudaMemsetAsync(void* start, int byte, size_t bytes, cudaStream_t stream) {
  return call([&] {
    return lies_in(Space::kDevice, start, bytes) && stream && gpu_at(start) == stream->gpu &&
           enqueue(stream, [=] { std::memset(start, byte, bytes); });
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return create(stream);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return destroy(stream); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call([&] {
    if (stream && !stream->queue.empty()) wait_for(*add_mark(*stream));
    return stream != nullptr;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call([&] {
    if (!stream) return false;
    if (stream->gpu == event->gpu || state.machine.skipped_wait-- != 0)
      stream->queue.push_back({{}, event->last});
    return true;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return create(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call(
      [&] { return stream && stream->gpu == event->gpu && (event->last = add_mark(*stream)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] {
    if (event->last) wait_for(*event->last);
    return true;
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    if (!start->last || !end->last || !start->last->reached || !end->last->reached) return false;
    *milliseconds =
        std::chrono::duration<float, std::milli>(*end->last->reached - *start->last->reached)
            .count();
    return true;
  });
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  return call([&] {
    const int most = most_shared_bytes(state.machine.capability);
    shared_limits[{current_gpu, kernel}] = std::min(value, most);
    return attribute == cudaFuncAttributeMaxDynamicSharedMemorySize && value <= most;
  });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* kernel,
                                void** arguments) {
  return call([&] {
    ++state.counters.kernel_launches;
    state.counters.last_blocks = static_cast<int>(launch->gridDim.x);
    auto node = describe({const_cast<void*>(kernel), launch->gridDim, launch->blockDim,
                          static_cast<unsigned>(launch->dynamicSmemBytes), arguments, nullptr});
    if (!node || !launch->stream || launch->stream->gpu != current_gpu) return false;
    node->overlaps = launch->numAttrs > 0;
    return can_run(*node) && enqueue(launch->stream, [node] { run(*node); });
  });
}

cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned /*flags*/) { return create(graph); }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) { return destroy(runnable); }

cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t* added, cudaGraph_t graph,
                                   const cudaGraphNode_t* after, size_t count,
                                   const cudaKernelNodeParams* launch) {
  return call([&] {
    const auto node = describe(*launch);
    if (!node) return false;
    *added = &graph->nodes.emplace_back(*node);
    for (const Node* earlier : std::span(after, count)) {
      if (earlier->gpu == current_gpu || state.machine.skipped_edge-- != 0)
        (*added)->after.push_back(earlier);
    }
    return can_run(*node);
  });
}

#if CUDART_VERSION < 13000
#define cudaGraphAddDependencies cudaGraphAddDependencies_v2
#endif
cudaError_t cudaGraphAddDependencies(cudaGraph_t /*graph*/, const cudaGraphNode_t* from,
                                     const cudaGraphNode_t* to, const cudaGraphEdgeData* edge,
                                     size_t count) {
  return call([&] {
    (*to)->after.push_back(*from);
    (*to)->overlaps = edge->type == cudaGraphDependencyTypeProgrammatic;
    return count == 1 && (*from)->gpu == (*to)->gpu && can_run(**to);
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  if (const cudaError_t status = create(runnable); status != cudaSuccess) return status;
  return call([&] {
    ++state.counters.graphs_built;
    for (const Node& node : graph->nodes) {
      (*runnable)->sources.push_back(&node);
      (*runnable)->nodes.push_back(node);
    }
    (*runnable)->order = schedule(**runnable);
    return true;
  });
}

cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t runnable, cudaGraphNode_t source,
                                             const cudaKernelNodeParams* launch) {
  return call([&] {
    ++state.counters.node_updates;
    auto node = describe(*launch);
    const auto found = std::ranges::find(runnable->sources, source);
    if (!node || found == runnable->sources.end() || source->gpu != current_gpu) return false;
    node->overlaps = source->overlaps;
    runnable->nodes[found - runnable->sources.begin()] = *node;
    return true;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  return call([&] {
    ++state.counters.graph_launches;
    return enqueue(stream, [graph = *runnable] {
      for (const int index : graph.order) run(graph.nodes[index]);
    });
  });
}
