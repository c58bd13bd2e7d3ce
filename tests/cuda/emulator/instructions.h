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

// Each lane's operand is a bool, which becomes true if any lane's was.
void any_lane(void* const (&lanes)[kLanes]);

struct MmaOperands {
  float* sums;
  const std::uint32_t* a;
  std::uint32_t b[2];
  bool is_bf16 = false;
};
void mma(void* const (&lanes)[kLanes]);

// These are the parts of mma(), which a warpgroup's products share. A Square is operand A, and a
// Tile is operand B.
using Square = float[16][16];
using Tile = float[16][8];
float widen(std::uint16_t bits, bool is_bf16);
void read_a(int lane, const std::uint32_t* words, bool is_bf16, Square& a);
void multiply_add(const Square& a, const Tile& b, float* const (&sums)[kLanes]);

struct TileOperands {
  std::uint32_t* tiles;
  const void* row;
  bool transposed;
};
void load_tiles(void* const (&lanes)[kLanes]);

}  // namespace reasoning_core::emulator
