// Brings a matrix's weights into a quantised WeightFormat, in the same way for every device.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/weight_format.h"
#include "model/tensor.h"

namespace reasoning_core {

// This says how one matrix is to be kept.
struct Encoding {
  WeightFormat format;
  // This many inputs share a scale. It is 0 for a format that has no scales.
  int scale_inputs = 0;
  // If this is set, the checkpoint's own codes are kept, and otherwise its weights are rounded.
  bool as_published = false;
  // If this is set, the CPU's integer products keep about 16 bits of each activation, and not 8.
  bool fine_inputs = false;
  // This is QuantisedMatrix::order, for codes that are kept.
  std::vector<int> order{};

  bool operator==(const Encoding&) const = default;
};

// One output of a matrix, with a byte for each code.
struct EncodedOutput {
  // These are padded to a whole kScaleGroup.
  std::vector<std::uint8_t> codes;
  // These are the scales' bits, in the format's kind of Scales.
  std::vector<std::uint16_t> scales;
  // These exist only in Scales::kF16AndZero.
  std::vector<std::uint8_t> zeros;
  // This is NaN if one of the weights is not finite.
  float factor = 0;
};

// Returns the encoding that keeps a published matrix as it is.
Encoding published_encoding(const QuantisedMatrix& matrix);

// Reads `count` outputs from `first` on, for a quantised encoding.
std::vector<EncodedOutput> encode(const Tensor& matrix, const Encoding& encoding, int first,
                                  int count);

// Returns the weight that a code stands for, apart from its output's factor.
float decode(WeightFormat format, std::uint8_t code, std::uint16_t scale, std::uint8_t zero);
// Returns a whole matrix's weights, as the encoding leaves them.
std::vector<float> decoded(const Tensor& matrix, const Encoding& encoding);

}  // namespace reasoning_core
