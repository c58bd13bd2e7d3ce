// What more than one kernel is built from.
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

// These load and store in one instruction.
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

// Two int8 values of a word, as halves. A byte under the exponent of 1,024 is 1,024 plus itself.
RC_DEVICE Word widen_even_bytes(Word word) {
  constexpr Word kTwice = 0x00010001;
  return subtract_halves((word & 0xff * kTwice) | 0x6400 * kTwice, (0x6400 + kInt8Bias) * kTwice);
}
RC_DEVICE Word widen_odd_bytes(Word word) { return widen_even_bytes(word >> 8); }

// Where a chunk stands in a shared tile with kChunks to a row. The same chunk of 8 consecutive
// rows, which ldmatrix reads together, lands in 8 different banks. The pattern repeats every 8 rows
// and chunks: add whole repeats outside, or each address takes a register of its own.
template <int kChunks>
RC_DEVICE int swizzled(int row, int chunk) {
  static_assert(kChunks == 4 || kChunks % 8 == 0);
  return (row * kChunks + (chunk ^ (kChunks == 4 ? row / 2 % 4 : row % 8))) * kChunkBytes;
}

// Rows [first_row, first_row + 8) and chunks [4 slice, 4 slice + 4) of such a tile.
template <int kChunks, bool kTransposed = false>
RC_DEVICE void load_swizzled(Word (&tiles)[4], const std::byte* tile, int first_row, int slice) {
  const int own = swizzled<kChunks>(lane_index() % 8, slice % 2 * 4 + lane_index() / 8);
  load_tiles<kTransposed>(tiles, tile + own + (first_row * kChunks + slice / 2 * 8) * kChunkBytes);
}

// Calls load(item, stage), which issues copy_async, kStages - 1 items ahead of use(item, stage).
// Each goes through the items in order.
template <int kStages, class Load, class Use>
RC_DEVICE void pipeline(int items, const Load& load, const Use& use) {
  RC_UNROLL for (int item = 0; item < kStages - 1; ++item) {
    if (item < items) load(item, item);
    commit_copies();
  }
  int free_stage = kStages - 1;
  for (int item = 0; item < items; ++item) {
    wait_for_copies<kStages - 2>();
    // Everyone's share of this item has landed, and everyone is done with the last item's stage.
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

// Over each kLanes neighbours. All of them get the same bits.
template <int kLanes = kWarpLanes, class T, class Combine>
RC_DEVICE T reduce_lanes(T value, Combine combine) {
  RC_UNROLL for (int mask = kLanes / 2; mask > 0; mask /= 2) {
    value = combine(value, shuffle_xor(value, mask));
  }
  return value;
}

// reduce_block() takes this much from the start of shared memory.
constexpr int reduction_bytes(int threads) { return threads / kWarpLanes * 8; }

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
