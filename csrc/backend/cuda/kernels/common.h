// This header has the device functions that several of the CUDA kernels share. A "chunk" is 16
// bytes, and a "half" is a float16.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "backend/cuda/kernels.h"
#include "backend/cuda/kernels/ptx.h"
#include "base/numeric.h"

namespace reasoning_core::cuda {

constexpr int kWarpLanes = 32;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = std::numbers::log2e_v<float>;

// The three structs below are aligned so that each is loaded or stored by one instruction.
struct alignas(16) Chunk {
  Word words[4];
};
struct alignas(16) FourFloats {
  float values[4];
};
struct alignas(8) FourHalves {
  Word low, high;
};

template <class T>
RC_DEVICE T load(const void* from) {
  return *static_cast<const T*>(from);
}

template <class T>
RC_DEVICE void store(void* to, const T& value) {
  *static_cast<T*>(to) = value;
}

RC_DEVICE int lane_index() { return thread_index() & (kWarpLanes - 1); }
RC_DEVICE int warp_index() { return thread_index() / kWarpLanes; }

RC_DEVICE Half to_half(float value) { return static_cast<Half>(pack_halves(value, 0)); }

RC_DEVICE Word pack_operands(OperandType type, float low, float high) {
  return type == OperandType::kF16 ? pack_halves(low, high) : pack_bfloats(low, high);
}
RC_DEVICE Half to_operand(OperandType type, float value) {
  return static_cast<Half>(pack_operands(type, value, 0));
}
// Widens the operand in a word's low bits.
RC_DEVICE float from_operand(OperandType type, Word bits) {
  return type == OperandType::kF16 ? low_half(bits) : float_of_bits(bits << 16);
}

// Calls body<type>() for a type that is known only at run time.
template <class Body>
RC_DEVICE void with_operand_type(OperandType type, const Body& body) {
  if (type == OperandType::kF16) {
    body.template operator()<OperandType::kF16>();
  } else {
    body.template operator()<OperandType::kBf16>();
  }
}

// Returns body<index>(), on the host, for an index below kCount.
template <int kCount, class Body>
Launch with_index(int index, const Body& body) {
  if constexpr (kCount > 1) {
    if (index < kCount - 1) return with_index<kCount - 1>(index, body);
  }
  return body.template operator()<kCount - 1>();
}

// A kernel that has nothing to fetch early starts with this.
RC_DEVICE void follow_earlier_kernels() {
  let_next_kernel_start();
  wait_for_earlier_kernels();
}

// Converts the biased int8 values in bytes 0 and 2 of a word to two halves. 0x6400 is the half
// 1,024, and putting a byte in its low bits makes it 1,024 plus that byte. Subtracting 1,024 and
// the bias then leaves the value.
RC_DEVICE Word widen_even_bytes(Word word) {
  constexpr Word kTwice = 0x00010001;
  return subtract_halves((word & 0xff * kTwice) | 0x6400 * kTwice, (0x6400 + kInt8Bias) * kTwice);
}
RC_DEVICE Word widen_odd_bytes(Word word) { return widen_even_bytes(word >> 8); }

// A tile in shared memory is made of blocks of 8 rows by 8 chunks, as Hopper's hardware expects.
constexpr int kBlockBytes = 8 * 8 * kChunkBytes;

// Returns the byte offset of a chunk in a shared-memory tile that has kChunks chunks in each row.
// Chunks are permuted so that the same chunk of 8 consecutive rows, which ldmatrix reads together,
// falls in 8 different banks. The pattern repeats in every block. Callers should add whole blocks
// to the result and not to the arguments, or each address needs a register of its own.
template <int kChunks>
RC_DEVICE int swizzled(int row, int chunk) {
  static_assert(kChunks == 4 || kChunks % 8 == 0);
  if (kChunks == 4) return (row * 4 + (chunk ^ row / 2 % 4)) * kChunkBytes;
  return (row / 8 * (kChunks / 8) + chunk / 8) * kBlockBytes +
         (row % 8 * 8 + (chunk ^ row) % 8) * kChunkBytes;
}

// Loads rows [first_row, first_row + 8) and chunks [4 * slice, 4 * slice + 4) of a swizzled tile.
template <int kChunks, bool kTransposed = false>
RC_DEVICE void load_swizzled(Word (&tiles)[4], const std::byte* tile, int first_row, int slice) {
  const int own = swizzled<kChunks>(lane_index() % 8, slice % 2 * 4 + lane_index() / 8);
  load_tiles<kTransposed>(tiles,
                          tile + own + first_row * kChunks * kChunkBytes + slice / 2 * kBlockBytes);
}

// Runs a software pipeline over kStages buffers in shared memory. It calls load(item, stage), which
// must issue copy_async(), kStages - 1 items ahead of use(item, stage). Both callbacks see the
// items in order.
template <int kStages, class Load, class Use>
RC_DEVICE void pipeline(int items, const Load& load, const Use& use) {
  RC_DO_NOT_UNROLL for (int item = 0; item < kStages - 1; ++item) {
    if (item < items) load(item, item);
    commit_copies();
  }
  int free_stage = kStages - 1;
  for (int item = 0; item < items; ++item) {
    wait_for_copies<kStages - 2>();
    // After this barrier, every thread's copies for this item have arrived, and every thread has
    // finished with the previous item's stage.
    sync_block();
    if (item + kStages - 1 < items) load(item + kStages - 1, free_stage);
    commit_copies();
    free_stage = free_stage == kStages - 1 ? 0 : free_stage + 1;
    use(item, free_stage);
  }
}

struct Sum {
  template <class T>
  RC_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  RC_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  RC_DEVICE std::uint64_t operator()(std::uint64_t a, std::uint64_t b) const {
    return a > b ? a : b;
  }
};

// A Rank packs a value and an id into one integer. A higher value has a higher rank, and among
// equal values the lower id does. The rank 0 is below that of every id.
using Rank = std::uint64_t;

RC_DEVICE Rank rank_of(float value, int id) {
  // Adding zero turns -0 into +0, so that the two get the same rank.
  const Word bits = float_bits(value + 0.0F);
  return Rank{bits >> 31 != 0 ? ~bits : bits | 0x80000000U} << 32 | ~static_cast<Word>(id);
}

RC_DEVICE int id_of(Rank rank) { return static_cast<int>(~static_cast<Word>(rank)); }

// Combines `value` over each group of kLanes neighbouring lanes. Every lane of a group gets a
// bit-identical result.
template <int kLanes = kWarpLanes, class T, class Combine>
RC_DEVICE T reduce_lanes(T value, Combine combine) {
  RC_UNROLL for (int mask = kLanes / 2; mask > 0; mask /= 2) {
    value = combine(value, shuffle_xor(value, mask));
  }
  return value;
}

// Returns how many bytes reduce_block() uses at the start of shared memory.
constexpr int reduction_bytes(int threads) { return threads / kWarpLanes * 8; }

// Combines `value` over all kThreads threads of the block, and returns the result to each of them.
template <int kThreads, class T, class Combine>
RC_DEVICE T reduce_block(T value, Combine combine) {
  T* by_warp = reinterpret_cast<T*>(shared_memory());
  value = reduce_lanes(value, combine);
  if (lane_index() == 0) by_warp[warp_index()] = value;
  sync_block();
  value = by_warp[0];
  RC_UNROLL for (int warp = 1; warp < kThreads / kWarpLanes; ++warp) {
    value = combine(value, by_warp[warp]);
  }
  sync_block();
  return value;
}

}  // namespace reasoning_core::cuda
