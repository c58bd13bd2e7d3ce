#include "emulator/instructions.h"

#include <algorithm>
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

void any_lane(void* const (&lanes)[kLanes]) {
  const bool any = std::ranges::any_of(lanes, [](void* lane) { return *static_cast<bool*>(lane); });
  for (void* lane : lanes) *static_cast<bool*>(lane) = any;
}

float widen(std::uint16_t bits, bool is_bf16) {
  return is_bf16 ? bf16_to_float(bits) : kWidened[bits];
}

void read_a(int lane, const std::uint32_t* words, bool is_bf16, Square& a) {
  for (int i = 0; i < 8; ++i) {
    a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] =
        widen(words[i / 2] >> i % 2 * 16, is_bf16);
  }
}

// A GPU adds the 16 products in another order, and truncates. That is not modelled.
void multiply_add(const Square& a, const Tile& b, float* const (&sums)[kLanes]) {
  using Row = float __attribute__((vector_size(32)));
  Row rows[16];
  std::memcpy(rows, b, sizeof rows);
  Row products[16] = {};
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) products[m] += a[m][k] * rows[k];
    products[m] *= state.machine.mma_gain;
    products[m][0] *= state.machine.first_column_gain;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i)
      sums[lane][i] += products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

void mma(void* const (&lanes)[kLanes]) {
  Square a;
  Tile b;
  float* sums[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = *static_cast<MmaOperands*>(lanes[lane]);
    read_a(lane, own.a, own.is_bf16, a);
    for (int i = 0; i < 4; ++i)
      b[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] =
          widen(own.b[i / 2] >> i % 2 * 16, own.is_bf16);
    sums[lane] = own.sums;
  }
  multiply_add(a, b, sums);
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
