#pragma once

#include "backend/cuda/layout.h"
#include "backend/cuda/runtime.h"
#include "base/numeric.h"

namespace reasoning_core::cuda {

// Rows on the GPU, reused from step to step. The padding is zero, and kernels rely on that.
template <class Element>
class BufferOf {
 public:
  // The contents are not kept. `columns` is the same each time.
  void reserve(int rows, int columns, const Stream& stream) {
    stride_ = round_up(columns, kMatrixPadding);
    if (memory_.grow_to(rows * stride_ * sizeof(Element))) memory_.fill(0, stream);
  }

  Rows<Element> rows() const { return {memory_.data<Element>(), stride_}; }
  Rows<const Element> read(int first = 0) const { return {rows()[first], stride_}; }

  float scale = 1;  // The true values are this many times the stored ones.

 private:
  DeviceMemory memory_;
  std::ptrdiff_t stride_ = 0;
};

}  // namespace reasoning_core::cuda
