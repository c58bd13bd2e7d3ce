// What config.json says about a checkpoint that was published with quantised weights.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace reasoning_core {

class Fields;

// FP8 is E4M3, and FP4 is E2M1.
enum class CodeType { kInt4, kInt8, kFp4, kFp8 };

// A scheme is one way to quantise a matrix. Each block of outputs by inputs has a scale.
struct Scheme {
  // A block of this size covers its whole dimension.
  static constexpr int kWhole = 0;

  CodeType codes = CodeType::kInt4;
  int block_outputs = 1;
  int block_inputs = kWhole;
  // If this is set, each block of integers also has the code that stands for 0.
  bool has_zeros = false;
  // If this is set, a tensor must say which group each input is in.
  bool reordered = false;

  bool operator==(const Scheme&) const = default;
};

// A model may mix schemes, and leave some matrices in floats. The config only says which schemes
// occur. Each matrix's own tensors say which one it has, so no pattern of names is ever matched.
struct Quantisation {
  // This says how the tensors are named and packed. The first is also the layout of the FP8 and
  // ModelOpt checkpoints, apart from some names.
  enum class Layout { kCompressedTensors, kAwq, kGptq };

  Layout layout = Layout::kCompressedTensors;
  std::vector<Scheme> schemes;
  // GPTQ's first format stores each zero less one.
  int zero_offset = 0;
};

// Returns nothing for a checkpoint of floats, and refuses by name any scheme that is not supported.
std::optional<Quantisation> read_quantisation(const Fields& config);

std::string name_of(CodeType codes);

}  // namespace reasoning_core
