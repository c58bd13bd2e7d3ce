#pragma once

#include <cstddef>

#include "backend/cpu/kernels.h"
#include "base/memory.h"
#include "base/numeric.h"

namespace reasoning_core::cpu {

// A buffer holds rows of floats, and is reused from step to step.
class Buffer {
 public:
  // Makes room for so many rows, and does not keep the contents.
  void reserve(int rows, int columns) {
    // A product writes whole blocks, and a matrix's last segment may start at any column. A row
    // takes an odd number of cache lines, so that a tile's rows fall in different sets.
    stride_ = round_up(columns, kRowPadding) + kRowPadding + 16;
    columns_ = columns;
    memory_.grow_to(rows * stride_ * sizeof(float));
  }

  float* row(int index) const { return memory_.data<float>() + index * stride_; }
  std::ptrdiff_t stride() const { return stride_; }
  int columns() const { return columns_; }

 private:
  Mapping memory_;
  std::ptrdiff_t stride_ = 0;
  int columns_ = 0;
};

}  // namespace reasoning_core::cpu
