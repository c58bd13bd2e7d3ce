// The emulated instructions, fed and read as CuTe says the real ones are.
#include <doctest/doctest.h>

#include <cute/tensor.hpp>
#include <numeric>
#include <random>

#include "base/numeric.h"
#include "emulator/instructions.h"

namespace reasoning_core::emulator {
namespace {

template <class Operands>
void execute(Instruction instruction, Operands (&operands)[kLanes]) {
  void* pointers[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) pointers[lane] = &operands[lane];
  instruction(pointers);
}

// CuTe maps (lane, value) to an index in a column-major matrix: A is [m][k], B [n][k] and C [m][n].
TEST_CASE("mma's fragments agree with CuTe's") {
  using Traits = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
  std::mt19937 random(1);
  const auto matrix = [&](int size) {
    std::vector<float> values(size);
    for (float& value : values) value = static_cast<float>(random() % 200) - 100;
    return values;
  };
  const std::vector<float> a = matrix(16 * 16);
  const std::vector<float> b = matrix(8 * 16);
  std::vector<float> c = matrix(16 * 8);

  std::uint32_t a_words[kLanes][4];
  float sums[kLanes][4];
  MmaOperands operands[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto word = [&](const std::vector<float>& from, auto layout, int i) {
      return float_to_f16(from[layout(lane, 2 * i)]) |
             std::uint32_t{float_to_f16(from[layout(lane, 2 * i + 1)])} << 16;
    };
    for (int i = 0; i < 4; ++i) {
      a_words[lane][i] = word(a, Traits::ALayout{}, i);
      sums[lane][i] = c[Traits::CLayout{}(lane, i)];
    }
    operands[lane] = {
        sums[lane], a_words[lane], {word(b, Traits::BLayout{}, 0), word(b, Traits::BLayout{}, 1)}};
  }
  execute(mma, operands);
  for (int i = 0; i < 16 * 8; ++i) {
    for (int k = 0; k < 16; ++k) c[i] += a[i % 16 + 16 * k] * b[i / 16 + 8 * k];
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) CHECK(sums[lane][i] == c[Traits::CLayout{}(lane, i)]);
  }
}

// CuTe maps (lane, bit) to a bit of the tiles, on each side.
template <class Operation>
void check_ldmatrix(bool transposed) {
  using Traits = cute::Copy_Traits<Operation>;
  alignas(128) std::uint16_t halves[4 * 8 * 8];
  std::iota(std::begin(halves), std::end(halves), 0);
  here.shared = std::as_writable_bytes(std::span(halves));
  std::uint32_t tiles[kLanes][4];
  TileOperands operands[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    operands[lane] = {tiles[lane], &halves[typename Traits::SrcLayout{}(lane, 0) / 16], transposed};
  }
  execute(load_tiles, operands);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const int half = static_cast<int>(tiles[lane][i / 2] >> i % 2 * 16 & 0xffff);
      CHECK(half == typename Traits::DstLayout{}(lane, 16 * i) / 16);
    }
  }
}

TEST_CASE("ldmatrix's fragments agree with CuTe's") {
  check_ldmatrix<cute::SM75_U32x4_LDSM_N>(false);
  check_ldmatrix<cute::SM75_U16x8_LDSM_T>(true);
}

}  // namespace
}  // namespace reasoning_core::emulator
