#pragma once

#include <cstddef>

#include "backend/cpu/kernels.h"
#include "base/memory.h"
#include "base/numeric.h"

namespace reasoning_core::cpu {

// Rows of floats, reused from step to step.
class Buffer {
 public:
  // The contents are not kept.
  void reserve(int rows, int columns) {
    // An odd number of cache lines, so that a tile's rows do not compete for one cache set.
    stride_ = round_up(columns, kRowPadding) + 16;
    memory_.grow_to(rows * stride_ * sizeof(float));
  }

  float* row(int index) const { return memory_.data<float>() + index * stride_; }
  std::ptrdiff_t stride() const { return stride_; }

 private:
  Mapping memory_;
  std::ptrdiff_t stride_ = 0;
};

}  // namespace reasoning_core::cpu
