#include "backend/cpu/products.h"

#include <algorithm>

namespace reasoning_core::cpu {
namespace {

// With fewer rows than this, two threads that read one block lose more than one that waits.
constexpr int kLeastRowsToDivide = 32;
// A task rounds this many groups of inputs in every row.
constexpr int kGroupsInTask = 8;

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

Matmul product_of(const PackedMatrix& matrix, Epilogue epilogue, int rows, const float* in,
                  std::ptrdiff_t in_stride, float* out, std::ptrdiff_t out_stride) {
  return {.matrix = matrix,
          .epilogue = epilogue,
          .multiplier = 1,
          .rows = rows,
          .in = in,
          .in_stride = in_stride,
          .rounded = nullptr,
          .rounded_stride = rows * matrix.passes,
          .out = out,
          .out_stride = out_stride};
}

void round_inputs(const Kernels& kernels, ThreadPool& pool, Mapping& memory, Matmul& product) {
  const int groups = rounded_groups(product.matrix);
  if (groups == 0) return;
  memory.grow_to(sizeof(InputGroup) * groups * product.rounded_stride);
  product.rounded = memory.data<InputGroup>();
  pool.run_if(groups * product.rows >= kLeastGroupsToShare, ceil_div(groups, kGroupsInTask),
              [&](int task, int /*thread*/) {
                kernels.round_inputs(product, task * kGroupsInTask,
                                     std::min(groups, (task + 1) * kGroupsInTask));
              });
}

Epilogue activating_epilogue(const Activation& activation, int segment, int segments) {
  if (activation.kind == Activation::Kind::kSquaredRelu) return Epilogue::kSquaredRelu;
  if (segments == 1) return Epilogue::kGated;
  return segment == 0 ? Epilogue::kStore : Epilogue::kGate;
}

// Segments go in order, so each one overwrites the padding of the one before.
void Products::run(Epilogue epilogue, float multiplier, const Buffer& in, int rows,
                   std::span<const PackedSegment> matrix, Buffer& out,
                   const Activation& activation) {
  for (const auto& [packed, first_output] : matrix) {
    Matmul product = product_of(packed, epilogue, rows, in.row(0), in.stride(),
                                out.row(0) + first_output, out.stride());
    product.multiplier = multiplier;
    product.activation = activation;
    round_inputs(*kernels_, *pool_, rounded_, product);
    multiply(product);
  }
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
