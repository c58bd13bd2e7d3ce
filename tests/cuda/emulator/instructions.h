// These functions emulate the instructions that all the lanes of a warp execute together. Each
// takes a pointer to every lane's operands, which are laid out as the PTX manual describes.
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
