// How weights, activations and KV lie in the GPU's memory. Host code and kernels both read this.
//
// Tensor cores get 16 bits on both sides and sum in f32. The usual type is f16, which holds a bf16
// weight exactly unless it is below 2^-17, and rounds activations eight times more finely than
// bf16.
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

constexpr WeightFormat kF16Format{Codes::kF16, Scales::kNone};
constexpr WeightFormat kBf16Format{Codes::kBf16, Scales::kNone};

// A model's products all multiply one of these types. Attention always multiplies f16.
enum class OperandType : std::int32_t { kF16, kBf16 };

// A matrix is cut into panels of outputs, and a panel into groups of inputs: [panel][group][bytes].
// In a gated matrix, a panel has 8 gate outputs and then their 8 up outputs.
//
// A group is two A operands of mma.m16n8k16, of which each lane holds 8 pairs of weights. In a
// quantised format, the lanes' codes come first, in 8 or 4 bits. Any higher bits follow, then 16
// bits of scale for each output, and then any zeros.
struct PackedMatrix {
  const std::byte* data = nullptr;
  const float* bias = nullptr;     // [panel][kPanelOutputs], or null.
  const float* factors = nullptr;  // [panel][kPanelOutputs], in a quantised format.
  // If this is not null, the matrix's input i is column order[i] of the activations.
  const int* order = nullptr;
  // These two leave out the padding. A gate and its up output count as one.
  int outputs = 0;
  int inputs = 0;
  int panels = 0;
  WeightFormat format = kF16Format;

  constexpr int groups() const {
    return (inputs + kMatrixPadding - 1) / kMatrixPadding * (kMatrixPadding / kGroupInputs);
  }
};

constexpr int kGroupWeights = kPanelOutputs * kGroupInputs;
constexpr int kHighBitsOffset = kGroupWeights / 2;
constexpr int kZerosAfterScales = 2 * kPanelOutputs;

constexpr int scales_offset(WeightFormat format) {
  return kGroupWeights * code_bits(format.codes) / 8;
}

constexpr int group_bytes(WeightFormat format) {
  const int scales = format.scales == Scales::kFp8 ? 2 : 1;
  return scales_offset(format) + kPanelOutputs * scales * scale_bytes(format.scales);
}

// These two say which lane holds a weight of a group, and in which of its pairs.
constexpr int lane_of(int output, int input) { return output % 8 * 4 + input % 8 / 2; }
constexpr int pair_of(int output, int input) { return input / 8 * 2 + output / 8; }

// Returns where a weight stands in a group of float16.
constexpr int half_place(int output, int input) {
  const int pair = pair_of(output, input);
  return pair / 4 * 256 + lane_of(output, input) * 8 + pair % 4 * 2 + input % 2;
}

// Returns where an output's scale stands among those of a group, and its zero among the zeros.
constexpr int scale_place(int output) { return output % 8 * 2 + output / 8; }

// A view of a matrix of activations.
template <class Element>
struct Rows {
  Element* data;
  std::ptrdiff_t stride;

  constexpr Element* operator[](int row) const { return data + row * stride; }
};

// A view of the rows that a product reads.
struct Operands {
  Half* data = nullptr;
  int stride = 0;
  OperandType type = OperandType::kF16;

  constexpr Half* operator[](int row) const { return data + std::ptrdiff_t{row} * stride; }
};

// The driver's description of some Operands, from which Hopper copies boxes of kBoxInputs columns.
struct alignas(128) TensorMap {
  std::uint64_t opaque[16];
};
constexpr int kBoxInputs = 64;

// An entry in the table of contents that a step's upload starts with.
struct alignas(8) ListEntry {
  // The list starts this many words after the entry.
  int offset;
  int size;
};

// A List is part of a step's upload. A kernel finds its place and its size in the GPU's memory, so
// that a graph's arguments stay the same from step to step.
template <class Item>
struct List {
  const ListEntry* entry = nullptr;

  constexpr int size() const { return entry->size; }
  constexpr const Item* data() const {
    return reinterpret_cast<const Item*>(reinterpret_cast<const Word*>(entry) + entry->offset);
  }
  constexpr const Item& operator[](int index) const { return data()[index]; }
};

// Heads are padded with zeros to 64, 128, 256 or 512. One KV head's share of one layer of a page
// is:
//   keys    [kPageTokens][padded_dim], in f16 or int8
//   values  [kPageTokens][padded_dim], always finite, since attention multiplies unseen ones by 0
//   peaks   [2][kPageTokens] floats, in int8 only: what 127 stands for in each key and value
// One warp can attend with a head of up to this size.
constexpr int kLargestNarrowHead = 128;

constexpr int position_bytes(int padded_dim, KvFormat format) {
  return padded_dim * (format == KvFormat::kInt8 ? 1 : 2);
}

constexpr int head_bytes(int padded_dim, KvFormat format) {
  return 2 * kPageTokens *
         (position_bytes(padded_dim, format) + (format == KvFormat::kInt8 ? 4 : 0));
}

// In latent attention, a layer's share of a page is instead:
//   latents [kPageTokens][padded_dim], of 256 or 512, in f16 or int8, and always finite
//   rotary  [kPageTokens][kPaddedRotary], in f16 in any format
//   peaks   [kPageTokens] floats, in int8 only
constexpr int kLargestLatent = 512;
constexpr int kPaddedRotary = 64;
constexpr int kRotaryBytes = 2 * kPaddedRotary;

constexpr int latent_bytes(int padded_dim, KvFormat format) {
  return kPageTokens *
         (position_bytes(padded_dim, format) + kRotaryBytes + (format == KvFormat::kInt8 ? 4 : 0));
}

// In each 16 int8 dimensions, the first 8 take the even bytes. Then ldmatrix, which moves pairs of
// bytes, gives whole mma operands as the even and the odd bytes of a register.
constexpr int int8_kv_place(int dim) { return dim / 16 * 16 + dim % 8 * 2 + dim % 16 / 8; }

// The table of rotations has a cosine for each position in the first half of the padded dimensions,
// and the sine in the second. It lies as operands B of mma, so that a lane loads 16 bytes of 32
// dimensions at once: [position / 8][dim / 32][lane][8 halves].
constexpr std::ptrdiff_t rotation_place(int padded_dim, int position, int dim) {
  return std::ptrdiff_t{position} / 8 * 8 * padded_dim + dim / 32 * 256 +
         (position % 8 * 4 + dim % 8 / 2) * 8 + dim % 32 / 8 * 2 + dim % 2;
}

// Returns the dimension that stands at a place in a padded head, or -1 for padding. The head is
// split into two halves, so that one lane holds both dimensions that RoPE mixes. The first
// `rotated` pairs are RoPE's, and any other dimensions pair with their neighbours. Queries and keys
// are stored in this order, which does not change their products.
constexpr int paired_dim(int padded_dim, int dim, int rotated, int place) {
  const int pair = place % (padded_dim / 2);
  const int half = place / (padded_dim / 2);
  if (pair >= dim / 2) return -1;
  return pair < rotated ? half * rotated + pair : 2 * pair + half;
}

// This is the bias that int8 keys are stored without; see backend/key_smoothing.h.
struct KeyBias {
  // This is null if the keys are stored whole: [kv head][padded_dim], in paired order.
  const float* values = nullptr;
  // This is null in a layer without RoPE. Nothing has to be added back there, since adding the same
  // to all of a query's scores changes no softmax.
  const Half* rotations = nullptr;
  // No element of `values` is larger than this.
  double peak = 1;
};

// The pool as one layer sees it. Both pointers are to the layer's share of a first slot.
struct LayerPages {
  std::byte* data;
  // The slots from device_slots on are in host memory that is mapped for the GPU.
  std::byte* host_data;
  std::size_t page_bytes, host_page_bytes;
  // A slot is cut into lanes, each with so many of the layer's heads.
  int lane_bytes;
  int heads_in_lane = 1;
  Slot device_slots;
  std::int16_t padded_dim;
  KvFormat format;
  // This is 1 in a layer of latent attention.
  int is_latent = 0;
  int part = 0;
  // If there is this list, page() takes an index into it in place of a slot, and adds `part`.
  List<Slot> part_slots{};

  constexpr int bytes_of_head() const {
    return is_latent != 0 ? latent_bytes(padded_dim, format) : head_bytes(padded_dim, format);
  }
  // Returns the position that a byte of a head's share belongs to. The peaks count as position 0.
  constexpr int position_at(int byte) const {
    const int first_bytes = position_bytes(padded_dim, format);
    if (byte < kPageTokens * first_bytes) return byte / first_bytes;
    const int position =
        (byte - kPageTokens * first_bytes) / (is_latent != 0 ? kRotaryBytes : first_bytes);
    return position < kPageTokens ? position : 0;
  }
  // Returns the layer's share of a slot's first lane.
  constexpr std::byte* page(Slot slot) const {
    if (part_slots.entry) slot = part_slots[slot + part];
    return slot < device_slots ? data + slot * page_bytes
                               : host_data + (slot - device_slots) * host_page_bytes;
  }
  constexpr int offset_of(int kv_head) const {
    return kv_head / heads_in_lane * lane_bytes + kv_head % heads_in_lane * bytes_of_head();
  }
};

// The numbers of one layer's query heads and KV heads, and the size of a result without padding.
struct Heads {
  int queries;
  int kv;
  int dim;

  constexpr int group() const { return queries / kv; }
};

}  // namespace reasoning_core::cuda
