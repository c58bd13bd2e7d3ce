#pragma once

#include "backend/cuda/layout.h"
#include "backend/cuda/runtime.h"
#include "base/numeric.h"

namespace reasoning_core::cuda {

// A BufferOf is a matrix of activations on the GPU, with one row for each token, which is reused
// from step to step. Rows are padded with zeros to a multiple of kMatrixPadding columns, and the
// kernels rely on those zeros.
template <class Element>
class BufferOf {
 public:
  // Makes room for `rows` rows, which may lose the contents. `columns` must be the same in every
  // call.
  void reserve(int rows, int columns, const Stream& stream, int spare_columns = 0) {
    stride_ = round_up(columns + spare_columns, kMatrixPadding);
    columns_ = columns;
    if (memory_.grow_to(rows * stride_ * sizeof(Element))) memory_.fill(0, stream);
  }

  bool has_room(int rows) const {
    return stride_ > 0 && rows * stride_ * sizeof(Element) <= memory_.size();
  }
  Rows<Element> rows() const { return {memory_.data<Element>(), stride_}; }
  int columns() const { return columns_; }
  // Returns a read-only view of the rows from `first` on.
  Rows<const Element> read(int first = 0) const { return {rows()[first], stride_}; }

 private:
  DeviceMemory memory_;
  std::ptrdiff_t stride_ = 0;
  int columns_ = 0;
};

// An OperandBuffer holds what a product will read.
struct OperandBuffer : BufferOf<Half> {
  Operands operands() const { return {rows().data, static_cast<int>(rows().stride), type}; }

  OperandType type = OperandType::kF16;
  // The true values are the stored ones multiplied by this scale.
  float scale = 1;
};

}  // namespace reasoning_core::cuda
