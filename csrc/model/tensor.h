#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/numeric.h"

namespace reasoning_core {

enum class DType { kBf16, kF16, kF32 };

constexpr std::size_t dtype_bytes(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

// Reads some of a tensor's bytes, in row-major order. Many threads may call it at once.
using ReadBytes = std::function<void(std::uint64_t offset, std::size_t bytes, void* out)>;

struct QuantisedMatrix;
struct Tensor;

// Any row of a transpose needs the whole matrix. Backends read one matrix after another, so several
// transposes can share this memory of the last one that was read.
struct LastTranspose {
  std::mutex mutex;
  std::shared_ptr<const Tensor> matrix;
  std::vector<std::byte> bytes;
};

// A tensor that is still in its checkpoint. Backends read it piece by piece into their own layout,
// so a model is never in memory twice.
struct Tensor {
  DType dtype = DType::kF32;
  // A vector has one row.
  int rows = 0;
  int columns = 0;
  ReadBytes read{};
  // This is set if the checkpoint has the matrix quantised. `read` then decodes it to float32.
  std::shared_ptr<const QuantisedMatrix> quantised{};

  std::size_t row_bytes() const { return columns * dtype_bytes(dtype); }
  std::size_t bytes() const { return rows * row_bytes(); }

  // These return views, which read from this tensor when they are read. Only the first two keep a
  // matrix quantised.
  Tensor some_rows(int first, int count) const;
  // This view has `count` rows of each `period`, from the row `first` of that period on.
  Tensor periodic_rows(int period, int first, int count) const;
  Tensor some_columns(int first, int count) const;
  Tensor transposed(const std::shared_ptr<LastTranspose>& last) const;
  Tensor reshaped(int new_rows, int new_columns) const {
    return {dtype, new_rows, new_columns, read};
  }
  // The view of a vector has a row for each of its elements.
  Tensor as_column() const { return reshaped(columns, 1); }
  // The view of a vector has `offset` added to each element.
  Tensor plus(float offset) const;
  static Tensor identity(int size);
  void read_rows(int first, int count, void* out) const;
  void read_rows_as_floats(int first, int count, float* out) const;
  // Reads the whole tensor.
  std::vector<float> floats() const;
};

// Returns a tensor that owns its values.
template <class Element>
Tensor tensor_of(DType dtype, int rows, int columns, std::vector<Element> values) {
  const auto kept = std::make_shared<const std::vector<Element>>(std::move(values));
  return {dtype, rows, columns, [kept](std::uint64_t offset, std::size_t bytes, void* out) {
            std::memcpy(out, reinterpret_cast<const char*>(kept->data()) + offset, bytes);
          }};
}

// Returns the reader of a tensor whose rows are computed. `rows_of(first, count)` gives a vector
// with those rows.
template <class RowsOf>
ReadBytes read_by_rows(std::size_t row_bytes, RowsOf rows_of) {
  return [=](std::uint64_t offset, std::size_t bytes, void* out) {
    const auto first = static_cast<int>(offset / row_bytes);
    const auto end = static_cast<int>(ceil_div<std::uint64_t>(offset + bytes, row_bytes));
    const auto rows = rows_of(first, end - first);
    std::memcpy(out, reinterpret_cast<const char*>(rows.data()) + offset % row_bytes, bytes);
  };
}

bool same_contents(const Tensor& a, const Tensor& b);

// A checkpoint's tensors, by name.
class TensorSource {
 public:
  virtual ~TensorSource() = default;
  virtual bool contains(const std::string& name) const = 0;
  // `shape` is [columns] or [rows, columns]. Throws if the tensor is missing or has another shape.
  virtual Tensor get(const std::string& name, const std::vector<int>& shape) const = 0;
  // Returns the matrix at `index` of a tensor whose shape is [count, rows, columns]. A source that
  // makes its tensors up need not override this.
  virtual Tensor get_slice(const std::string& name, int index, int /*count*/, int rows,
                           int columns) const {
    return get(name + "." + std::to_string(index), {rows, columns});
  }
  // Returns a tensor of any shape that has `count` elements, as a vector.
  virtual Tensor get_flat(const std::string& name, int count) const { return get(name, {count}); }
  // Reads a tensor of `count` 64-bit integers.
  virtual std::vector<std::int64_t> integers(const std::string& name, int count) const = 0;
};

}  // namespace reasoning_core
