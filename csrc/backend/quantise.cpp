#include "backend/quantise.h"

#include <algorithm>
#include <cmath>

#include "backend/cpu/dispatch.h"
#include "base/numeric.h"
#include "model/quantised_matrix.h"

namespace reasoning_core {
namespace {

// Returns the factor for an output's published scales. A lone scale becomes the factor itself. For
// several it is a power of two, so that scales which were published in 16 bits stay exact.
float factor_of_scales(std::span<const float> scales, Scales kind) {
  if (kind == Scales::kFp8) return kFp8Shrinkage;
  float peak = 0;
  for (const float scale : scales) peak = std::max(peak, std::abs(scale));
  if (peak == 0) return 1;
  return scales.size() == 1 ? peak : std::ldexp(1.0F, std::ilogb(peak));
}

EncodedOutput keep_output(const QuantisedMatrix& matrix, const QuantisedRows& rows, Scales kind,
                          std::size_t row, std::size_t inputs) {
  const auto groups = ceil_div<std::size_t>(inputs, matrix.group);
  const auto codes = std::span(rows.codes).subspan(row * inputs, inputs);
  const auto scales = std::span(rows.scales).subspan(row * groups, groups);
  const float factor = factor_of_scales(scales, kind);
  EncodedOutput output{{codes.begin(), codes.end()}, {}, {}, factor * matrix.factor};
  output.codes.resize(round_up<std::size_t>(inputs, kScaleGroup));
  for (const float scale : scales) {
    const std::uint16_t half = float_to_f16(scale / factor);
    output.scales.push_back(kind == Scales::kFp8 ? (half >> kFp8Shift & 0x7f) | (half >> 8 & 0x80)
                                                 : half);
  }
  if (matrix.has_zeros) {
    const auto zeros = std::span(rows.zeros).subspan(row * groups, groups);
    output.zeros.assign(zeros.begin(), zeros.end());
  }
  return output;
}

// `weights` is [outputs.size()][inputs].
void round_outputs(const float* weights, int inputs, WeightFormat format,
                   std::span<EncodedOutput> outputs) {
  std::vector<cpu::RoundedOutput> places;
  for (EncodedOutput& output : outputs) {
    output.codes.resize(round_up(inputs, kScaleGroup));
    output.scales.resize(ceil_div(inputs, kScaleGroup));
    places.push_back({weights, output.codes.data(), output.scales.data(), &output.factor});
    weights += inputs;
  }
  const auto top_code = static_cast<float>((1 << code_bits(format.codes)) - 1);
  const float zero_step = format.scales == Scales::kPacked ? packed_zero_step(format.codes) : 0;
  const cpu::Kernels& kernels = cpu::chosen_kernels();
  for (int first = 0; first < count_of(places); first += kernels.lanes) {
    const int count = std::min(kernels.lanes, count_of(places) - first);
    kernels.round_weights({&places[first], count, inputs, top_code, zero_step});
  }
}

}  // namespace

Encoding published_encoding(const QuantisedMatrix& matrix) {
  constexpr Codes kCodes[] = {Codes::kInt4, Codes::kInt8, Codes::kFp4, Codes::kFp8};
  const bool nvfp4 = matrix.codes == CodeType::kFp4 && matrix.group <= kScaleGroup / 2;
  const Scales scales = nvfp4              ? Scales::kFp8
                        : matrix.has_zeros ? Scales::kF16AndZero
                                           : Scales::kF16;
  return {.format = {kCodes[static_cast<int>(matrix.codes)], scales},
          .scale_inputs = nvfp4 ? kScaleGroup / 2 : round_up(matrix.group, kScaleGroup),
          .as_published = true,
          .fine_inputs = true,
          .order = matrix.order};
}

std::vector<EncodedOutput> encode(const Tensor& matrix, const Encoding& encoding, int first,
                                  int count) {
  std::vector<EncodedOutput> outputs(count);
  if (encoding.as_published) {
    const QuantisedRows rows = matrix.quantised->read(first, count);
    for (int row = 0; row < count; ++row)
      outputs[row] =
          keep_output(*matrix.quantised, rows, encoding.format.scales, row, matrix.columns);
  } else {
    std::vector<float> weights(std::size_t{1} * count * matrix.columns);
    matrix.read_rows_as_floats(first, count, weights.data());
    round_outputs(weights.data(), matrix.columns, encoding.format, outputs);
  }
  return outputs;
}

float decode(WeightFormat format, std::uint8_t code, std::uint16_t scale, std::uint8_t zero) {
  const float level = format.codes == Codes::kFp8   ? fp8_to_float(code)
                      : format.codes == Codes::kFp4 ? fp4_to_float(code)
                                                    : static_cast<float>(code);
  switch (format.scales) {
    case Scales::kFp8:
      return level * fp8_to_float(scale) / kFp8Shrinkage;
    case Scales::kPacked:
      return (level -
              static_cast<float>(scale & kPackedZeroMask) * packed_zero_step(format.codes)) *
             f16_to_float((scale & ~kPackedZeroMask) >> kPackedScaleShift);
    case Scales::kF16AndZero:
      return (level - static_cast<float>(zero)) * f16_to_float(scale);
    default:
      return (level - static_cast<float>(usual_zero(format.codes))) * f16_to_float(scale);
  }
}

std::vector<float> decoded(const Tensor& matrix, const Encoding& encoding) {
  std::vector<float> weights(std::size_t{1} * matrix.rows * matrix.columns);
  float* row = weights.data();
  for (const EncodedOutput& output : encode(matrix, encoding, 0, matrix.rows)) {
    for (int i = 0; i < matrix.columns; ++i) {
      const int group = i / encoding.scale_inputs;
      const std::uint8_t zero = output.zeros.empty() ? 0 : output.zeros[group];
      row[encoding.order.empty() ? i : encoding.order[i]] =
          output.factor * decode(encoding.format, output.codes[i], output.scales[group], zero);
    }
    row += matrix.columns;
  }
  return weights;
}

}  // namespace reasoning_core
