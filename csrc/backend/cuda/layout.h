// How weights, activations and KV lie in the GPU's memory. Host code and kernels both read this.
//
// Tensor cores get f16 on both sides and sum in f32. f16 holds a bf16 weight exactly, unless it is
// below 2^-17, and rounds activations eight times more finely than bf16 would.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/weight_format.h"
#include "cache/page.h"

namespace reasoning_core::cuda {

using Half = std::uint16_t;
using Word = std::uint32_t;

constexpr float kLargestHalf = 65504;
// A chunk is what one thread copies at once, and also one row of an ldmatrix tile.
constexpr int kChunkBytes = 16;
// int8 values are stored with this added, since unsigned bytes widen in fewer instructions.
constexpr int kInt8Bias = 128;

// A matrix's sizes, and rows of activations, are padded with zeros to a multiple of this.
constexpr int kMatrixPadding = 128;
constexpr int kPanelOutputs = 16;
constexpr int kGroupInputs = kScaleGroup;

// A matrix is cut into panels of outputs, and a panel into groups of inputs: [panel][group][bytes].
// A group is two A operands of mma.m16n8k16, in the order of the lanes' registers, and then any
// scales. In a gated matrix, a panel has 8 gate outputs and then their 8 up outputs.
struct PackedMatrix {
  const std::byte* data = nullptr;
  const float* bias = nullptr;  // [panel][kPanelOutputs], or null.
  // This count leaves out the padding, and takes a gate and its up output as one.
  int outputs = 0;
  int panels = 0;
  int groups = 0;
  // The GPU has kF16 and kInt8.
  WeightFormat format = WeightFormat::kF16;
};

constexpr int kGroupWeights = kPanelOutputs * kGroupInputs;

constexpr int group_bytes(WeightFormat format) {
  return kPanelOutputs * static_cast<int>(bytes_for_output(format, kGroupInputs));
}

// Returns where a weight stands among a group's codes.
constexpr int weight_place(WeightFormat format, int output, int input) {
  const int lane = output % 8 * 4 + input % 8 / 2;
  if (format == WeightFormat::kInt8) return lane * 16 + input / 8 * 4 + input % 2 * 2 + output / 8;
  return input / 16 * 256 + lane * 8 + input % 16 / 8 * 4 + output / 8 * 2 + input % 2;
}

// Returns where an output's scale stands among the halves that follow an int8 group's weights.
constexpr int scale_place(int output) { return output % 8 * 2 + output / 8; }

// A view of a matrix of activations.
template <class Element>
struct Rows {
  Element* data;
  std::ptrdiff_t stride;

  constexpr Element* operator[](int row) const { return data + row * stride; }
};

// Heads are padded with zeros to 64 or 128. One KV head's share of one layer of a page is:
//   keys    [kPageTokens][padded_dim], in f16 or int8
//   values  [kPageTokens][padded_dim], always finite, since attention multiplies unseen ones by 0
//   peaks   [2][kPageTokens] floats, in int8 only: what 127 stands for in each key and value
constexpr int kLargestHead = 128;

constexpr int position_bytes(int padded_dim, KvFormat format) {
  return padded_dim * (format == KvFormat::kInt8 ? 1 : 2);
}

constexpr int head_bytes(int padded_dim, KvFormat format) {
  return 2 * kPageTokens *
         (position_bytes(padded_dim, format) + (format == KvFormat::kInt8 ? 4 : 0));
}

// In each 16 int8 dimensions, the first 8 take the even bytes. Then ldmatrix, which moves pairs of
// bytes, gives whole mma operands as the even and the odd bytes of a register.
constexpr int int8_kv_place(int dim) { return dim / 16 * 16 + dim % 8 * 2 + dim % 16 / 8; }

// The pool as one layer sees it. Both pointers are to the layer's share of a first slot.
struct LayerPages {
  std::byte* data;
  // The slots from device_slots on are in host memory that is mapped for the GPU.
  std::byte* host_data;
  std::size_t page_bytes;
  Slot device_slots;
  std::int16_t padded_dim;
  KvFormat format;

  constexpr std::byte* head(Slot slot, int kv_head) const {
    std::byte* page = slot < device_slots ? data + slot * page_bytes
                                          : host_data + (slot - device_slots) * page_bytes;
    return page + kv_head * head_bytes(padded_dim, format);
  }
};

// The numbers of one layer's query heads and KV heads, and their size without padding.
struct Heads {
  int queries;
  int kv;
  int dim;

  constexpr int group() const { return queries / kv; }
};

}  // namespace reasoning_core::cuda
