// A matrix of a published quantised checkpoint, in one form for all the ways of storing it.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "model/quantisation.h"
#include "model/tensor.h"

namespace reasoning_core {

// Some consecutive outputs of a matrix. Integer codes are unsigned, and without `zeros`, the middle
// code stands for 0.
struct QuantisedRows {
  std::vector<std::uint8_t> codes;  // [output][input], with a byte for each code.
  std::vector<float> scales;        // [output][group]
  std::vector<std::uint8_t> zeros;  // [output][group], or empty.
};

struct QuantisedMatrix {
  CodeType codes = CodeType::kInt4;
  // This many consecutive inputs share a scale. An output's last group may have fewer.
  int group = 0;
  bool has_zeros = false;
  // Every weight is also multiplied by this.
  float factor = 1;
  // GPTQ may group inputs that are not neighbours. The codes are then read in an order that brings
  // each group together, and order[i] is the input to which code i belongs. Otherwise it is empty.
  std::vector<int> order{};
  // Many threads may call this at once. It throws if the data is damaged.
  std::function<QuantisedRows(int first, int count)> read{};
  // The fingerprint covers these: the size and the bytes of each of the checkpoint's own tensors,
  // and the settings that they are read by.
  std::vector<std::pair<std::size_t, ReadBytes>> stored{};
  std::vector<int> settings{};
};

// Returns a tensor that reads as the matrix's weights in float32, and has it in Tensor::quantised.
Tensor as_tensor(QuantisedMatrix matrix, int rows, int columns);

float fp8_to_float(std::uint8_t code);
float fp4_to_float(std::uint8_t code);

}  // namespace reasoning_core
