#include "emulator/instructions.h"

#include <cstring>
#include <vector>

#include "base/numeric.h"
#include "emulator/state.h"

namespace reasoning_core::emulator {
namespace {

// [f16 bits]
const std::vector<float> kWidened = [] {
  std::vector<float> values(1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = f16_to_float(bits);
  return values;
}();

}  // namespace

void shuffle_xor(void* const (&lanes)[kLanes]) {
  const auto of = [&](int lane) -> auto& { return *static_cast<ShuffleOperands*>(lanes[lane]); };
  std::uint64_t before[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) before[lane] = of(lane).value;
  for (int lane = 0; lane < kLanes; ++lane) of(lane).value = before[lane ^ of(lane).lane_mask];
}

// A GPU adds the 16 products in another order, and truncates. That is not modelled.
void mma(void* const (&lanes)[kLanes]) {
  using Row = float __attribute__((vector_size(32)));
  const auto of = [&](int lane) -> auto& { return *static_cast<MmaOperands*>(lanes[lane]); };
  float a[16][16];
  Row b[16];
  Row products[16] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int half = 0; half < 2; ++half) {
      const auto widen = [&](std::uint32_t word) { return kWidened[word >> 16 * half & 0xffff]; };
      const int k = lane % 4 * 2 + half;
      for (int i = 0; i < 4; ++i) a[lane / 4 + i % 2 * 8][k + i / 2 * 8] = widen(of(lane).a[i]);
      for (int i = 0; i < 2; ++i) b[k + i * 8][lane / 4] = widen(of(lane).b[i]);
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) products[m] += a[m][k] * b[k];
    products[m] *= state.machine.mma_gain;
    products[m][0] *= state.machine.first_column_gain;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      of(lane).sums[i] += products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  }
}

void load_tiles(void* const (&lanes)[kLanes]) {
  const auto of = [&](int lane) -> auto& { return *static_cast<TileOperands*>(lanes[lane]); };
  for (int tile = 0; tile < 4; ++tile) {
    std::uint16_t halves[8][8];
    unsigned banks = 0;
    for (int row = 0; row < 8; ++row) {
      const void* address = of(8 * tile + row).row;
      if (!is_shared_chunk(address)) {
        state.report("illegal address: a row of an ldmatrix");
        return;
      }
      std::memcpy(halves[row], address, sizeof halves[row]);
      banks |= 1U << reinterpret_cast<std::uintptr_t>(address) / 16 % 8;
    }
    state.counters.bank_conflicts += banks == 0xff ? 0 : 1;
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto element = [&](int half) -> std::uint32_t {
        const int t = lane % 4 * 2 + half;
        return of(lane).transposed ? halves[t][lane / 4] : halves[lane / 4][t];
      };
      of(lane).tiles[tile] = element(0) | element(1) << 16;
    }
  }
}

}  // namespace reasoning_core::emulator
