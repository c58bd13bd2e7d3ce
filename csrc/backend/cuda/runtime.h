// The CUDA backend uses the CUDA runtime through these wrappers. They throw an Error when a call
// fails, and release their resources on destruction.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>

#include "backend/cuda/gpu.h"
#include "backend/cuda/layout.h"
#include "base/memory.h"

namespace reasoning_core::cuda {

std::string describe_error(cudaError_t status);
// Throws unless `status` is cudaSuccess. `doing` completes the message "CUDA failed while ...".
// Running out of memory throws kCapacity, and any other failure throws kInternal.
void check(cudaError_t status, const char* doing);

// Destroy is a std::unique_ptr deleter that calls kDestroy. It ignores the status, because a
// destructor can do nothing about a failure, and the next CUDA call reports any error that
// persists.
template <auto kDestroy>
struct Destroy {
  template <class T>
  void operator()(T* resource) const {
    kDestroy(resource);
  }
};
template <class Pointer, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroy<kDestroy>>;

void choose_gpu(int ordinal);
// Lets the current GPU's kernels reach another's memory. Throws kDevice if the hardware cannot.
void allow_access_to(int ordinal);

// A CurrentGpu makes a GPU the calling thread's current device, and restores the previous device on
// destruction. That matters because the thread may belong to the user, who may have selected
// another GPU.
class CurrentGpu {
 public:
  explicit CurrentGpu(int ordinal);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

 private:
  int before_ = 0;
};

class Stream {
 public:
  Stream();
  cudaStream_t get() const { return stream_.get(); }
  void wait() const;
  // upload() and download() queue asynchronous copies to and from the GPU. The host memory must be
  // pinned, and must be left alone until the stream has made the copy.
  void upload(void* to, const void* from, std::size_t bytes) const;
  void download(void* to, const void* from, std::size_t bytes) const;

 private:
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
};

class Event {
 public:
  // An event that keeps no time is quicker to wait for.
  enum class Use : std::uint8_t { kTiming, kOrdering };

  explicit Event(Use use = Use::kTiming);
  cudaEvent_t get() const { return event_.get(); }
  void record(const Stream& stream) const;
  // Waits until the stream reaches the event. Returns at once if the event was never recorded.
  void wait() const;
  double seconds_since(const Event& earlier) const;

 private:
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

// Memory is the base of the growable buffers below. It owns one allocation, which kFree releases.
template <auto kFree>
class Memory {
 public:
  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(start_.get());
  }
  std::size_t size() const { return size_; }

 protected:
  // Replaces the allocation if it is smaller than `bytes`, and returns whether it did. Allocating
  // synchronises with the whole GPU, so the size at least doubles each time.
  template <class Allocate>
  bool grow(std::size_t bytes, const Allocate& allocate) {
    if (bytes <= size_) return false;
    if (bytes < 2 * size_) bytes = 2 * size_;
    size_ = 0;
    start_.reset();
    start_.reset(allocate(bytes));
    size_ = bytes;
    return true;
  }

 private:
  Owned<void*, kFree> start_;
  std::size_t size_ = 0;
};

class DeviceMemory : public Memory<cudaFree> {
 public:
  DeviceMemory() = default;
  explicit DeviceMemory(std::size_t bytes) { grow_to(bytes); }
  // Ensures that the size is at least `bytes`. Returns true if the buffer had to grow, which loses
  // its contents.
  bool grow_to(std::size_t bytes);
  void fill(int byte, const Stream& stream) const;
};

class PinnedMemory : public Memory<cudaFreeHost> {
 public:
  // Ensures that the size is at least `bytes`. If the buffer has to grow, its contents are lost.
  void grow_to(std::size_t bytes);
};

// MappedMemory is pinned host memory that kernels can also access in place. The host addresses it
// by data(), and kernels by on_current_gpu().
class MappedMemory {
 public:
  // Returns false if the system will not pin so much.
  [[nodiscard]] bool allocate(std::size_t bytes, std::optional<int> numa_node);
  std::byte* data() const { return memory_.data(); }
  std::byte* on_current_gpu() const;

 private:
  Mapping memory_;
  Owned<void*, cudaHostUnregister> pinned_;
};

// CUDA 13 gave this function the name of its older form.
#if CUDART_VERSION >= 13000
inline constexpr auto add_graph_edges = cudaGraphAddDependencies;
#else
inline constexpr auto add_graph_edges = cudaGraphAddDependencies_v2;
#endif

// Describes the first `rows` of some operands, to be copied in boxes of `box_rows`.
TensorMap map_operands(const Operands& operands, int rows, int box_rows);

// Returns how many bytes each of the shards on these GPUs could take, if all took the same.
std::size_t free_for_each(std::span<const Gpu> gpus);

}  // namespace reasoning_core::cuda
