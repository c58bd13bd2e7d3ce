// The instructions that a warp carries out together, as the PTX manual lays out their operands.
#pragma once

#include <cstdint>

#include "emulator/threads.h"

namespace reasoning_core::emulator {

struct ShuffleOperands {
  std::uint64_t value;
  int lane_mask;
};
void shuffle_xor(void* const (&lanes)[kLanes]);

struct MmaOperands {
  float* sums;
  const std::uint32_t* a;
  std::uint32_t b[2];
};
void mma(void* const (&lanes)[kLanes]);

struct TileOperands {
  std::uint32_t* tiles;
  const void* row;
  bool transposed;
};
void load_tiles(void* const (&lanes)[kLanes]);

}  // namespace reasoning_core::emulator
