#include "model/tensor.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core {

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
