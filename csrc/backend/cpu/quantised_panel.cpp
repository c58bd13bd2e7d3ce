#include "backend/cpu/quantised_panel.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/numeric.h"

namespace reasoning_core::cpu {
namespace {

// Packs a group's codes into words that lie `stride` bytes apart. The sizes are constants, so that
// the loops unroll: this runs for every weight of a load or an update.
template <int kBits, int kInputs = kScaleGroup>
void pack_codes(const std::uint8_t* codes, std::byte* to, std::size_t stride) {
  constexpr int kHighBits = kBits - 4;
  constexpr std::uint32_t kHighMask = ((1U << kHighBits) - 1) * 0x01010101U;
  std::array<std::uint32_t, kScaleGroup / 4> words{};
  for (int step = 0; step < kInputs / 4; ++step) {
    std::uint32_t four = 0;
    std::memcpy(&four, codes + 4 * step, sizeof four);
    if constexpr (kBits == 8) {
      words[step] = four;
    } else {
      words[step / 2] |= (four & 0x0f0f0f0fU) << (step % 2 * 4);
      words[4 + step * kHighBits / 8] |= (four >> 4 & kHighMask) << (step * kHighBits % 8);
    }
  }
  for (int word = 0; word < kInputs * kBits / 32; ++word)
    std::memcpy(to + word * stride, &words[word], sizeof words[word]);
}

}  // namespace

QuantisedPanel::QuantisedPanel(WeightFormat format, int inputs, int scale_inputs, int lanes)
    : format_(format),
      inputs_(inputs),
      scale_inputs_(scale_inputs),
      lanes_(lanes),
      bits_(code_bits(format.codes)),
      group_inputs_(std::min(scale_inputs, kScaleGroup)) {}

std::size_t QuantisedPanel::output_bytes() const {
  return std::size_t{1} * round_up(inputs_, group_inputs_) * bits_ / 8 +
         ceil_div(inputs_, scale_inputs_) * scale_bytes(format_.scales);
}

template <class OnScale, class OnCodes>
void QuantisedPanel::walk(const OnScale& on_scale, const OnCodes& on_codes) const {
  std::size_t at = 0;
  for (int input = 0, scale = 0; input < inputs_; input += group_inputs_) {
    if (input == scale * scale_inputs_) {
      on_scale(scale++, at);
      at += 2 * lanes_ * scale_bytes(format_.scales);
    }
    on_codes(input, at);
    at += 2 * lanes_ * group_inputs_ * bits_ / 8;
  }
}

std::size_t QuantisedPanel::word_offset(int column, int word) const {
  const int words = group_inputs_ * bits_ / 32;
  return 4 * (column < lanes_ ? word * lanes_ + column : (words + word - 1) * lanes_ + column);
}

void QuantisedPanel::write_codes(const std::uint8_t* codes, int column, std::byte* group) const {
  if (format_.codes == Codes::kFp8) {
    for (int i = 0; i < group_inputs_; ++i) group[i * 2 * lanes_ + column] = std::byte{codes[i]};
    return;
  }
  // Only NVFP4 has half groups.
  const auto pack = group_inputs_ < kScaleGroup ? pack_codes<4, kScaleGroup / 2>
                    : bits_ == 4                ? pack_codes<4>
                    : bits_ == 5                ? pack_codes<5>
                    : bits_ == 6                ? pack_codes<6>
                                                : pack_codes<8>;
  pack(codes, group + word_offset(column, 0), 4 * lanes_);
}

std::uint8_t QuantisedPanel::read_code(const std::byte* group, int column, int input) const {
  if (format_.codes == Codes::kFp8)
    return static_cast<std::uint8_t>(group[input * 2 * lanes_ + column]);
  const auto byte = [&](int word) {
    return static_cast<int>(group[word_offset(column, word) + input % 4]);
  };
  const int step = input / 4;
  if (bits_ == 8) return byte(step);
  const int low = byte(step / 2) >> (step % 2 * 4) & 15;
  const int high_bits = bits_ - 4;
  if (high_bits == 0) return low;
  return low | (byte(4 + step * high_bits / 8) >> (step * high_bits % 8) & ((1 << high_bits) - 1))
                   << 4;
}

void QuantisedPanel::write(const EncodedOutput& output, int column, std::byte* panel) const {
  const int size = std::min(2, scale_bytes(format_.scales));
  walk(
      [&](int index, std::size_t at) {
        std::memcpy(panel + at + column * size, &output.scales[index], size);
        if (!output.zeros.empty()) panel[at + 4 * lanes_ + column] = std::byte{output.zeros[index]};
      },
      [&](int first, std::size_t at) { write_codes(&output.codes[first], column, panel + at); });
}

void QuantisedPanel::read(const std::byte* panel, int column, float* weights) const {
  const int size = std::min(2, scale_bytes(format_.scales));
  std::uint16_t scale = 0;
  std::uint8_t zero = 0;
  walk(
      [&](int /*index*/, std::size_t at) {
        std::memcpy(&scale, panel + at + column * size, size);
        if (format_.scales == Scales::kF16AndZero)
          zero = static_cast<std::uint8_t>(panel[at + 4 * lanes_ + column]);
      },
      [&](int first, std::size_t at) {
        for (int i = 0; i < std::min(group_inputs_, inputs_ - first); ++i)
          weights[first + i] = decode(format_, read_code(panel + at, column, i), scale, zero);
      });
}

}  // namespace reasoning_core::cpu
