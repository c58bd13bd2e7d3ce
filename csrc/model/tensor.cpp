#include "model/tensor.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/numeric.h"
#include "model/quantised_matrix.h"

namespace reasoning_core {
namespace {

// Returns the bytes of a matrix's transpose. A quantised matrix has its scales along the wrong axis
// for that, so it becomes float16.
std::vector<std::byte> transpose(const Tensor& matrix) {
  std::vector<std::byte> stored(matrix.bytes());
  matrix.read_rows(0, matrix.rows, stored.data());
  const std::size_t width = matrix.quantised ? 2 : dtype_bytes(matrix.dtype);
  std::vector<std::byte> turned(width * matrix.rows * matrix.columns);
  const std::byte* from = stored.data();
  for (std::size_t row = 0; std::cmp_less(row, matrix.rows); ++row) {
    for (int column = 0; column < matrix.columns; ++column, from += dtype_bytes(matrix.dtype)) {
      std::byte* to = &turned[(row + std::size_t{1} * column * matrix.rows) * width];
      if (!matrix.quantised) {
        std::memcpy(to, from, width);
        continue;
      }
      float value = 0;
      std::memcpy(&value, from, sizeof value);
      const std::uint16_t half = float_to_f16(value);
      std::memcpy(to, &half, sizeof half);
    }
  }
  return turned;
}

void append(QuantisedRows& rows, const QuantisedRows& more) {
  rows.codes.insert(rows.codes.end(), more.codes.begin(), more.codes.end());
  rows.scales.insert(rows.scales.end(), more.scales.begin(), more.scales.end());
  rows.zeros.insert(rows.zeros.end(), more.zeros.begin(), more.zeros.end());
}

}  // namespace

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

Tensor Tensor::periodic_rows(int period, int first, int count) const {
  const int periods = rows / period;
  if (!quantised) {
    return reshaped(periods, period * columns)
        .some_columns(first * columns, count * columns)
        .reshaped(periods * count, columns);
  }
  QuantisedMatrix part = *quantised;
  part.read = [=, whole = quantised](int from, int wanted) {
    QuantisedRows found;
    for (int row = from; row < from + wanted;) {
      const int piece = std::min(from + wanted - row, count - row % count);
      append(found, whole->read(row / count * period + first + row % count, piece));
      row += piece;
    }
    return found;
  };
  return as_tensor(std::move(part), periods * count, columns);
}

Tensor Tensor::transposed(const std::shared_ptr<LastTranspose>& last) const {
  const auto read_turned = [last, matrix = std::make_shared<const Tensor>(*this)](
                               std::uint64_t offset, std::size_t bytes, void* out) {
    const std::scoped_lock lock(last->mutex);
    if (last->matrix != matrix) last->bytes = transpose(*matrix);
    last->matrix = matrix;
    std::memcpy(out, &last->bytes[offset], bytes);
  };
  return {quantised ? DType::kF16 : dtype, columns, rows, read_turned};
}

Tensor Tensor::plus(float offset) const {
  if (offset == 0) return *this;
  return {DType::kF32, rows, columns,
          [offset, whole = *this](std::uint64_t start, std::size_t bytes, void* out) {
            std::vector<float> values = whole.floats();
            for (float& value : values) value += offset;
            std::memcpy(out, &values[start / sizeof(float)], bytes);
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
  std::vector<float> values(static_cast<std::size_t>(rows) * columns);
  read_rows_as_floats(0, rows, values.data());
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
