#pragma once

#include <span>
#include <vector>

#include "backend/cpu/buffer.h"
#include "backend/cpu/kernels.h"
#include "base/memory.h"
#include "base/thread_pool.h"

namespace reasoning_core::cpu {

// Runs matrix products on the threads.
class Products {
 public:
  struct PackedSegment {
    PackedMatrix packed;
    int first_output;
  };
  using Matrix = std::vector<PackedSegment>;

  Products(const Kernels& kernels, ThreadPool& pool) : kernels_(&kernels), pool_(&pool) {}

  void run(Epilogue epilogue, float multiplier, const Buffer& in, int rows,
           std::span<const PackedSegment> matrix, Buffer& out);

 private:
  void round_inputs(Matmul& product);
  void multiply(const Matmul& product);

  const Kernels* kernels_;
  ThreadPool* pool_;
  Buffer scratch_;  // [thread]
  Mapping rounded_;
};

}  // namespace reasoning_core::cpu
