#pragma once

#include <cstddef>

#include "backend/cpu/kernels.h"
#include "backend/quantise.h"

namespace reasoning_core::cpu {

// Writes and reads single outputs of a quantised panel, in the layout that PackedMatrix describes.
// An output's `column` is its place among the panel's 2 * lanes.
class QuantisedPanel {
 public:
  QuantisedPanel(WeightFormat format, int inputs, int scale_inputs, int lanes);

  // Returns the bytes that each output takes.
  std::size_t output_bytes() const;
  void write(const EncodedOutput& output, int column, std::byte* panel) const;
  // Gives the weights in the order of their codes, and without the output's factor.
  void read(const std::byte* panel, int column, float* weights) const;

 private:
  // Calls on_scale(index, offset) for each row of scales, and on_codes(first input, offset) for
  // each group of codes, in the order in which they lie.
  template <class OnScale, class OnCodes>
  void walk(const OnScale& on_scale, const OnCodes& on_codes) const;
  void write_codes(const std::uint8_t* codes, int column, std::byte* group) const;
  std::uint8_t read_code(const std::byte* group, int column, int input) const;
  std::size_t word_offset(int column, int word) const;

  WeightFormat format_;
  int inputs_, scale_inputs_, lanes_;
  int bits_;
  int group_inputs_;
};

}  // namespace reasoning_core::cpu
