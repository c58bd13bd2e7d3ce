// CUDA's runtime, with every call checked and every resource owned.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>

#include "base/memory.h"

namespace reasoning_core::cuda {

std::string describe_error(cudaError_t status);
// `doing` completes "CUDA failed while ...". Running out of memory is kCapacity.
void check(cudaError_t status, const char* doing);

// A destructor can do nothing about a failure, and the next call reports a lasting one.
template <auto kDestroy>
struct Destroy {
  template <class T>
  void operator()(T* resource) const {
    kDestroy(resource);
  }
};
template <class Pointer, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroy<kDestroy>>;

// Makes a GPU the thread's current one for a while. The thread may be the user's, with its own.
class CurrentGpu {
 public:
  explicit CurrentGpu(int ordinal);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

 private:
  int before_ = 0;
  bool changed_;
};

class Stream {
 public:
  Stream();
  cudaStream_t get() const { return stream_.get(); }
  void wait() const;
  // The host's side must be pinned, and must stay as it is until the stream gets there.
  void upload(void* to, const void* from, std::size_t bytes) const;
  void download(void* to, const void* from, std::size_t bytes) const;

 private:
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
};

class Event {
 public:
  Event();
  cudaEvent_t get() const { return event_.get(); }
  void record(const Stream& stream) const;
  // Returns at once if it was never recorded.
  void wait() const;
  double seconds_since(const Event& earlier) const;

 private:
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

template <auto kFree>
class Memory {
 public:
  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(start_.get());
  }
  std::size_t size() const { return size_; }

 protected:
  // Allocating waits for the whole GPU, so growth at least doubles.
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
  // Whether it had to grow, which loses the contents.
  bool grow_to(std::size_t bytes);
  void fill(int byte, const Stream& stream) const;
};

class PinnedMemory : public Memory<cudaFreeHost> {
 public:
  // The contents are lost if it has to grow.
  void grow_to(std::size_t bytes);
};

// Pinned host memory that kernels can also use in place.
class MappedMemory {
 public:
  void allocate(std::size_t bytes, std::optional<int> numa_node);
  std::byte* data() const { return memory_.data(); }
  std::byte* on_gpu() const { return on_gpu_; }

 private:
  Mapping memory_;
  Owned<void*, cudaHostUnregister> pinned_;
  std::byte* on_gpu_ = nullptr;
};

// Of the current GPU.
std::size_t free_memory();

}  // namespace reasoning_core::cuda
