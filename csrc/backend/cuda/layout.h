// How weights, activations and KV lie in the GPU's memory. Host code and kernels both read this.
//
// Tensor cores get f16 on both sides and sum in f32. f16 holds a bf16 weight exactly, unless it is
// below 2^-17, and rounds activations eight times more finely than bf16 would.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cache/page.h"

namespace reasoning_core::cuda {

using Half = std::uint16_t;
using Word = std::uint32_t;

constexpr float kLargestHalf = 65504;
constexpr int kChunkBytes = 16;  // What one thread copies at once, and a row of one ldmatrix tile.
constexpr int kInt8Bias = 128;   // int8 values are stored unsigned, which widens in fewer steps.

// A matrix's sizes, and rows of activations, are padded with zeros to a multiple of this.
constexpr int kMatrixPadding = 128;
constexpr int kPanelOutputs = 16;
constexpr int kGroupInputs = 32;  // In int8 they share a scale.

// [panel][group of inputs][group_bytes]. A group is two A operands of mma.m16n8k16, in the order of
// the lanes' registers. In a gated matrix, a panel has 8 gate outputs and then their 8 up outputs.
struct PackedMatrix {
  const std::byte* data = nullptr;
  const float* bias = nullptr;  // [panel][kPanelOutputs], or null.
  int outputs = 0;              // Without padding. A gate and its up output count as one.
  int panels = 0;
  int groups = 0;
  int int8 = 0;  // Not a bool: kernel arguments are compared as bytes, so they have no padding.
};

constexpr int kGroupWeights = kPanelOutputs * kGroupInputs;

constexpr int group_bytes(bool int8) {
  return int8 ? kGroupWeights + kPanelOutputs * 2 : kGroupWeights * 2;
}

// Where a weight stands among a group's halves, or its bytes.
constexpr int weight_place(bool int8, int output, int input) {
  const int lane = output % 8 * 4 + input % 8 / 2;
  if (int8) return lane * 16 + input / 8 * 4 + input % 2 * 2 + output / 8;
  return input / 16 * 256 + lane * 8 + input % 16 / 8 * 4 + output / 8 * 2 + input % 2;
}

// Where an output's scale stands among the halves that follow an int8 group's weights.
constexpr int scale_place(int output) { return output % 8 * 2 + output / 8; }

template <class Element>
struct Rows {
  Element* data;
  std::ptrdiff_t stride;

  constexpr Element* operator[](int row) const { return data + row * stride; }
};

// Heads are padded with zeros to 64 or 128. One layer's and KV head's share of a page is:
//   keys    [kPageTokens][padded_dim], in f16 or int8
//   values  [kPageTokens][padded_dim], always finite, since attention multiplies unseen ones by 0
//   peaks   [2][kPageTokens] floats, in int8 only: what 127 stands for in each key and value
constexpr int kLargestHead = 128;

constexpr int position_bytes(int padded_dim, bool int8) { return padded_dim * (int8 ? 1 : 2); }

constexpr int head_bytes(int padded_dim, bool int8) {
  return 2 * kPageTokens * (position_bytes(padded_dim, int8) + (int8 ? 4 : 0));
}

// In each 16 int8 dimensions, the first 8 take the even bytes. Then ldmatrix, which moves pairs of
// bytes, gives whole mma operands as the even and the odd bytes of a register.
constexpr int int8_kv_place(int dim) { return dim / 16 * 16 + dim % 8 * 2 + dim % 16 / 8; }

// The pool, [slot][layer][kv head][head_bytes], as one layer sees it.
struct LayerPages {
  std::byte* data;
  std::byte* host_data;  // Mapped, for the slots from device_slots on.
  std::size_t page_bytes;
  Slot device_slots;
  std::int16_t padded_dim;
  std::int16_t int8;

  constexpr std::byte* head(Slot slot, int kv_head) const {
    std::byte* page = slot < device_slots ? data + slot * page_bytes
                                          : host_data + (slot - device_slots) * page_bytes;
    return page + kv_head * head_bytes(padded_dim, int8 != 0);
  }
};

struct Heads {
  int queries;
  int kv;
  int dim;  // Without padding.

  constexpr int group() const { return queries / kv; }
};

}  // namespace reasoning_core::cuda
