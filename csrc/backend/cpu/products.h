#pragma once

#include <span>
#include <vector>

#include "backend/cpu/buffer.h"
#include "backend/cpu/kernels.h"
#include "base/memory.h"
#include "base/thread_pool.h"

namespace reasoning_core::cpu {

// With fewer groups of inputs than this, rounding them takes less time than sharing that out.
constexpr int kLeastGroupsToShare = 256;

// Returns how many groups an integer product rounds a row of inputs to, or 0 for a product of
// floats.
int rounded_groups(const PackedMatrix& matrix);
// Returns how many floats of scratch a thread needs for a product of so many rows.
int scratch_floats(const Kernels& kernels, int rows);
// Returns a product whose multiplier is 1, and whose inputs are not yet rounded.
Matmul product_of(const PackedMatrix& matrix, Epilogue epilogue, int rows, const float* in,
                  std::ptrdiff_t in_stride, float* out, std::ptrdiff_t out_stride);
// Rounds an integer product's inputs into `memory`, on the threads. A product of floats needs none.
void round_inputs(const Kernels& kernels, ThreadPool& pool, Mapping& memory, Matmul& product);

// Returns the epilogue for one segment of an activated matrix. A gate and its up projection are one
// segment, or two if their encodings differ.
Epilogue activating_epilogue(const Activation& activation, int segment, int segments);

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
           std::span<const PackedSegment> matrix, Buffer& out, const Activation& activation = {});

 private:
  void multiply(const Matmul& product);

  const Kernels* kernels_;
  ThreadPool* pool_;
  Buffer scratch_;  // [thread]
  Mapping rounded_;
};

}  // namespace reasoning_core::cpu
