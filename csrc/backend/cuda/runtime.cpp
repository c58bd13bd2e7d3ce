#include "backend/cuda/runtime.h"

#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "base/fail.h"
#include "base/memory.h"

namespace reasoning_core::cuda {

std::string describe_error(cudaError_t status) {
  if (status != cudaErrorInitializationError) return cudaGetErrorString(status);
  return "it could not start, as it cannot after a fork. Start workers with \"spawn\"";
}

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  if (status == cudaErrorMemoryAllocation) {
    fail(ErrorCode::kCapacity, "memory ran out while ", doing,
         ". Lower kv_cache, prefill_chunk or max_batch, use int8 weights, or free the GPU of other "
         "programs.");
  }
  fail(ErrorCode::kInternal, "CUDA failed while ", doing, ": ", describe_error(status));
}

void choose_gpu(int ordinal) { check(cudaSetDevice(ordinal), "choosing a GPU"); }

void allow_access_to(int ordinal) {
  int current = 0;
  check(cudaGetDevice(&current), "asking for the current GPU");
  if (current == ordinal) return;
  int possible = 0;
  check(cudaDeviceCanAccessPeer(&possible, current, ordinal), "asking for peer access");
  if (possible == 0) {
    fail(ErrorCode::kDevice, "cuda:", current, " has no peer access to cuda:", ordinal,
         ", which splitting a model needs. `nvidia-smi topo -p2p r` shows which GPUs have it");
  }
  const cudaError_t status = cudaDeviceEnablePeerAccess(ordinal, 0);
  if (status != cudaErrorPeerAccessAlreadyEnabled) check(status, "enabling peer access");
  cudaGetLastError();
}

CurrentGpu::CurrentGpu(int ordinal) {
  check(cudaGetDevice(&before_), "asking for the current GPU");
  choose_gpu(ordinal);
}

CurrentGpu::~CurrentGpu() { cudaSetDevice(before_); }

Stream::Stream() {
  cudaStream_t stream = nullptr;
  // The stream is non-blocking so that it never waits for the default stream, which the rest of the
  // process may be using.
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  stream_.reset(stream);
}

void Stream::wait() const { check(cudaStreamSynchronize(get()), "running the model"); }

void Stream::upload(void* to, const void* from, std::size_t bytes) const {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, get()), "copying to the GPU");
}

void Stream::download(void* to, const void* from, std::size_t bytes) const {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, get()), "copying from the GPU");
}

Event::Event(Use use) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event,
                                 use == Use::kTiming ? cudaEventDefault : cudaEventDisableTiming),
        "making an event");
  event_.reset(event);
}

void Event::record(const Stream& stream) const {
  check(cudaEventRecord(event_.get(), stream.get()), "recording an event");
}

void Event::wait() const { check(cudaEventSynchronize(event_.get()), "waiting for an event"); }

double Event::seconds_since(const Event& earlier) const {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, earlier.event_.get(), event_.get()), "reading a timer");
  return milliseconds / 1e3;
}

bool DeviceMemory::grow_to(std::size_t bytes) {
  return grow(bytes, [](std::size_t size) {
    void* start = nullptr;
    check(cudaMalloc(&start, size), concat("taking ", format_bytes(size), " on the GPU").c_str());
    return start;
  });
}

void DeviceMemory::fill(int byte, const Stream& stream) const {
  if (size() > 0) check(cudaMemsetAsync(data(), byte, size(), stream.get()), "clearing memory");
}

void PinnedMemory::grow_to(std::size_t bytes) {
  grow(bytes, [](std::size_t size) {
    void* start = nullptr;
    check(cudaMallocHost(&start, size), concat("pinning ", format_bytes(size)).c_str());
    return start;
  });
}

bool MappedMemory::allocate(std::size_t bytes, std::optional<int> numa_node) {
  memory_ = Mapping(bytes);
  if (numa_node) bind_to_numa_node({data(), bytes}, *numa_node);
  if (bytes == 0) return true;
  // The memory is kept out of forked children. Otherwise copy-on-write could move this process to
  // new physical pages while the GPU still used the old ones.
  ::madvise(data(), bytes, MADV_DONTFORK);
  if (cudaHostRegister(data(), bytes, cudaHostRegisterMapped | cudaHostRegisterPortable) !=
      cudaSuccess) {
    memory_ = {};
    // The failure does not last, but another library in the process would find it here.
    cudaGetLastError();
    return false;
  }
  pinned_.reset(data());
  return true;
}

std::byte* MappedMemory::on_current_gpu() const {
  void* mapped = nullptr;
  if (pinned_) check(cudaHostGetDevicePointer(&mapped, data(), 0), "mapping host memory");
  return static_cast<std::byte*>(mapped);
}

TensorMap map_operands(const Operands& operands, int rows, int box_rows) {
  // Only the driver has this function, and the library must load where there is no driver.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault, nullptr),
          "looking for a function of the driver");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(operands.stride),
                              static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = sizeof(Half) * operands.stride;
  const cuuint32_t box[] = {kBoxInputs, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  if (!encode ||
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, operands.data, sizes, &row_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
    fail(ErrorCode::kInternal, "CUDA failed while describing a product's inputs");
  return std::bit_cast<TensorMap>(map);
}

std::size_t free_for_each(std::span<const Gpu> gpus) {
  std::size_t least = SIZE_MAX;
  for (const Gpu& gpu : gpus) {
    const CurrentGpu current(gpu.ordinal);
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the free memory");
    least = std::min(least, free / std::max<std::size_t>(
                                       1, std::ranges::count(gpus, gpu.ordinal, &Gpu::ordinal)));
  }
  return least;
}

}  // namespace reasoning_core::cuda
