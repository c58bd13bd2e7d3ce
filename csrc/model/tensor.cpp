#include "model/tensor.h"

#include <algorithm>

#include "base/numeric.h"
#include "model/quantised_matrix.h"

namespace reasoning_core {

Tensor Tensor::some_rows(int first, int count) const {
  if (quantised) {
    QuantisedMatrix part = *quantised;
    part.read = [whole = quantised, first](int from, int wanted) {
      return whole->read(first + from, wanted);
    };
    return as_tensor(std::move(part), count, columns);
  }
  return {dtype, count, columns,
          [whole = read, start = first * row_bytes()](std::uint64_t offset, std::size_t bytes,
                                                      void* out) {
            whole(start + offset, bytes, out);
          }};
}

Tensor Tensor::some_columns(int first, int count) const {
  const std::size_t skipped = first * dtype_bytes(dtype);
  const std::size_t width = count * dtype_bytes(dtype);
  return {dtype, rows, count,
          [=, whole = *this](std::uint64_t offset, std::size_t bytes, void* out) {
            for (std::size_t done = 0; done < bytes;) {
              const std::size_t row = (offset + done) / width;
              const std::size_t within = (offset + done) % width;
              const std::size_t piece = std::min(bytes - done, width - within);
              whole.read(row * whole.row_bytes() + skipped + within, piece,
                         static_cast<std::byte*>(out) + done);
              done += piece;
            }
          }};
}

Tensor Tensor::identity(int size) {
  return {DType::kBf16, size, size, [size](std::uint64_t offset, std::size_t bytes, void* out) {
            constexpr std::uint16_t kOne = 0x3f80;
            for (std::size_t i = 0; i < bytes / 2; ++i) {
              static_cast<std::uint16_t*>(out)[i] = (offset / 2 + i) % (size + 1) == 0 ? kOne : 0;
            }
          }};
}

void Tensor::read_rows(int first, int count, void* out) const {
  read(first * row_bytes(), count * row_bytes(), out);
}

void Tensor::read_rows_as_floats(int first, int count, float* out) const {
  if (dtype == DType::kF32) {
    read_rows(first, count, out);
    return;
  }
  std::vector<std::uint16_t> narrow(static_cast<std::size_t>(count) * columns);
  read_rows(first, count, narrow.data());
  if (dtype == DType::kBf16) {
    std::ranges::transform(narrow, out, [](std::uint16_t bits) { return bf16_to_float(bits); });
  } else {
    std::ranges::transform(narrow, out, [](std::uint16_t bits) { return f16_to_float(bits); });
  }
}

std::vector<float> Tensor::floats() const {
  std::vector<float> values(columns);
  read_rows_as_floats(0, 1, values.data());
  return values;
}

bool same_contents(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.rows != b.rows || a.columns != b.columns) return false;
  constexpr std::size_t kPiece = std::size_t{256} << 10;
  std::string left(kPiece, '\0');
  std::string right(kPiece, '\0');
  for (std::size_t offset = 0; offset < a.bytes() && left == right; offset += kPiece) {
    const std::size_t bytes = std::min(kPiece, a.bytes() - offset);
    a.read(offset, bytes, left.data());
    b.read(offset, bytes, right.data());
  }
  return left == right;
}

}  // namespace reasoning_core
