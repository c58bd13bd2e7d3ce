#include "model/quantised_matrix.h"

#include <array>
#include <cstring>
#include <limits>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

std::array<float, 256> levels_of(CodeType codes) {
  std::array<float, 256> levels{};
  for (int code = 0; code < 256; ++code) {
    levels[code] = codes == CodeType::kFp8   ? fp8_to_float(code)
                   : codes == CodeType::kFp4 ? fp4_to_float(code)
                                             : static_cast<float>(code);
  }
  return levels;
}

std::vector<float> dequantise(const QuantisedMatrix& matrix, int first, int count, int columns) {
  const QuantisedRows rows = matrix.read(first, count);
  const std::array<float, 256> levels = levels_of(matrix.codes);
  const int middle = matrix.codes == CodeType::kInt4   ? 8
                     : matrix.codes == CodeType::kInt8 ? 128
                                                       : 0;
  std::vector<float> weights(rows.codes.size());
  std::size_t group = 0;
  for (std::size_t start = 0; start < weights.size(); start += columns) {
    for (int i = 0; i < columns; ++group) {
      const float scale = rows.scales[group] * matrix.factor;
      const auto zero = static_cast<float>(matrix.has_zeros ? rows.zeros[group] : middle);
      for (const int end = std::min(columns, i + matrix.group); i < end; ++i) {
        const int input = matrix.order.empty() ? i : matrix.order[i];
        weights[start + input] = (levels[rows.codes[start + i]] - zero) * scale;
      }
    }
  }
  return weights;
}

}  // namespace

Tensor as_tensor(QuantisedMatrix matrix, int rows, int columns) {
  Tensor tensor{.dtype = DType::kF32, .rows = rows, .columns = columns};
  tensor.quantised = std::make_shared<const QuantisedMatrix>(std::move(matrix));
  tensor.read =
      read_by_rows(tensor.row_bytes(), [kept = tensor.quantised, columns](int first, int count) {
        return dequantise(*kept, first, count, columns);
      });
  return tensor;
}

// A float16 with the same sign, exponent and mantissa is 256 times smaller.
float fp8_to_float(std::uint8_t code) {
  if ((code & 0x7f) == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  return 256 * f16_to_float((code & 0x80) << 8 | (code & 0x7f) << 7);
}

float fp4_to_float(std::uint8_t code) {
  constexpr float kSizes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  return (code & 8) != 0 ? -kSizes[code & 7] : kSizes[code & 7];
}

}  // namespace reasoning_core
