#include "backend/cpu/products.h"

#include <algorithm>

namespace reasoning_core::cpu {
namespace {

// With fewer rows than this, two threads that read one block lose more than one that waits.
constexpr int kLeastRowsToDivide = 32;
// A task rounds this many groups of inputs in every row. With fewer groups in all than the second
// number, the rounding takes less time than sharing it out.
constexpr int kGroupsInTask = 8;
constexpr int kLeastGroupsToShare = 256;

// Returns the product for at most `count` of the rows, from `first` on.
Matmul some_rows(Matmul product, int first, int count) {
  product.rows = std::min(count, product.rows - first);
  product.in += first * product.in_stride;
  if (product.rounded) product.rounded += first * product.matrix.passes;
  product.out += first * product.out_stride;
  return product;
}

}  // namespace

int rounded_groups(const PackedMatrix& matrix) {
  if (!is_integer(matrix.format.codes) && matrix.format.codes != Codes::kFp4) return 0;
  return ceil_div(matrix.inputs, std::min(matrix.scale_inputs, kScaleGroup));
}

int scratch_floats(const Kernels& kernels, int rows) {
  return (kWidenedInputs + rows) * 4 * kernels.lanes;
}

// Segments go in order, so each one overwrites the padding of the one before.
void Products::run(Epilogue epilogue, float multiplier, const Buffer& in, int rows,
                   std::span<const PackedSegment> matrix, Buffer& out) {
  for (const auto& [packed, first_output] : matrix) {
    Matmul product{.matrix = packed,
                   .epilogue = epilogue,
                   .multiplier = multiplier,
                   .rows = rows,
                   .in = in.row(0),
                   .in_stride = in.stride(),
                   .rounded = nullptr,
                   .rounded_stride = rows * packed.passes,
                   .out = out.row(0) + first_output,
                   .out_stride = out.stride()};
    if (rounded_groups(packed) > 0) round_inputs(product);
    multiply(product);
  }
}

void Products::round_inputs(Matmul& product) {
  const int groups = rounded_groups(product.matrix);
  rounded_.grow_to(sizeof(InputGroup) * groups * product.rounded_stride);
  product.rounded = rounded_.data<InputGroup>();
  pool_->run_if(groups * product.rows >= kLeastGroupsToShare, ceil_div(groups, kGroupsInTask),
                [&](int task, int /*thread*/) {
                  kernels_->round_inputs(product, task * kGroupsInTask,
                                         std::min(groups, (task + 1) * kGroupsInTask));
                });
}

void Products::multiply(const Matmul& product) {
  const int rows = product.rows;
  const int blocks = product.matrix.blocks;
  const int threads = pool_->threads();
  scratch_.reserve(threads, scratch_floats(*kernels_, rows));
  if (rows < kLeastRowsToDivide) {
    pool_->run(blocks, [&](int block, int thread) {
      kernels_->matmul_block(product, block, scratch_.row(thread));
    });
    return;
  }
  // Each thread's share is as many whole blocks, and then some rows of those that are left over.
  const int whole = blocks / threads;
  const std::int64_t rows_left = std::int64_t{blocks % threads} * rows;
  pool_->run(threads * (whole + 1), [&](int task, int thread) {
    const int share = task / (whole + 1);
    float* scratch = scratch_.row(thread);
    if (task % (whole + 1) < whole) {
      kernels_->matmul_block(product, task - share, scratch);
      return;
    }
    const auto end = static_cast<int>(rows_left * (share + 1) / threads);
    for (auto at = static_cast<int>(rows_left * share / threads); at < end;) {
      const Matmul part = some_rows(product, at % rows, end - at);
      kernels_->matmul_block(part, threads * whole + at / rows, scratch);
      at += part.rows;
    }
  });
}

}  // namespace reasoning_core::cpu
