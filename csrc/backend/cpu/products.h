#pragma once

#include <span>
#include <vector>

#include "backend/cpu/buffer.h"
#include "backend/cpu/kernels.h"
#include "base/memory.h"
#include "base/thread_pool.h"

namespace reasoning_core::cpu {

// Returns how many groups an integer product rounds a row of inputs to, or 0 for a product of
// floats.
int rounded_groups(const PackedMatrix& matrix);
// Returns how many floats of scratch a thread needs for a product of so many rows.
int scratch_floats(const Kernels& kernels, int rows);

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
