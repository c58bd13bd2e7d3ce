// This variant of the product in matmul.h is for 16-bit weights and many rows. It converts
// ("widens") the weights to float32 once for all the rows, instead of once for each tile of rows.
// It works on a "stretch" of at most kWidenedInputs inputs at a time, and keeps the running sums in
// memory between stretches. Each output has the same multiply-adds in the same order as in
// matmul.h, so the results are bit-identical.
#pragma once

#include "backend/cpu/kernels/matmul.h"

namespace reasoning_core::cpu {
namespace {

// Widening once pays only with 16 lanes, where widening competes with the multiply-adds for
// execution ports. With fewer lanes it runs on other ports.
constexpr bool kWidensOnce = kLanes == 16;
constexpr int kLeastWidenedRows = 40;
constexpr std::ptrdiff_t kBlockOutputs = 4 * kLanes;
constexpr int kUnrolledInputs = 4;

RC_INLINE void store_pair(float* to, WeightPair pair) {
  store(to, pair.low);
  store(to + kLanes, pair.high);
}

// Widened reads one stretch of a block's weights from scratch memory, where they lie as
// [input][kBlockOutputs] floats.
struct Widened {
  RC_INLINE WeightPair read(std::ptrdiff_t k, int p) const { return load_pair(place(k, p)); }
  RC_INLINE float* place(std::ptrdiff_t k, int p) const {
    return floats + k * kBlockOutputs + p * 2 * kLanes;
  }
  float* floats;
};

// Widening reads packed weights, and also stores the floats in `into`. The first tile of rows reads
// through it, so that the stores overlap with that tile's arithmetic.
template <class Panel>
struct Widening {
  RC_INLINE WeightPair read(std::ptrdiff_t k, int p) const {
    const WeightPair pair = Panel::read(panels[p] + k * Panel::kStride);
    store_pair(into.place(k, p), pair);
    return pair;
  }
  const std::byte* panels[2];
  Widened into;
};

// Computes sums[kRows][kBlockOutputs] += in[kRows][count] * weights[count][kBlockOutputs].
template <int kRows, class Weights>
[[gnu::noinline]] void multiply_widened_tile(const float* in, std::ptrdiff_t in_stride,
                                             const Weights weights, std::ptrdiff_t count,
                                             float* sums, Prefetcher* upcoming) {
  Tile<kRows, 2> tile;
  tile.for_each([&](int r, int p, WeightPair& pair) RC_INLINE_LAMBDA {
    pair = load_pair(sums + r * kBlockOutputs + p * 2 * kLanes);
  });
  const auto add_input = [&](std::ptrdiff_t k) RC_INLINE_LAMBDA {
    const WeightPair pairs[] = {weights.read(k, 0), weights.read(k, 1)};
    tile.for_each([&](int r, int p, WeightPair& pair) RC_INLINE_LAMBDA {
      add_products<kRows>(pair, in[r * in_stride + k], pairs[p]);
    });
  };
  Prefetcher prefetchers[] = {upcoming[0], upcoming[1]};
  std::ptrdiff_t k = 0;
  for (; k + kUnrolledInputs <= count; k += kUnrolledInputs) {
    RC_UNROLL for (Prefetcher& prefetcher : prefetchers) prefetcher.step(kUnrolledInputs);
    RC_UNROLL for (int i = 0; i < kUnrolledInputs; ++i) add_input(k + i);
  }
  for (; k < count; ++k) add_input(k);
  RC_UNROLL for (int p = 0; p < 2; ++p) upcoming[p] = prefetchers[p];
  tile.for_each([&](int r, int p, const WeightPair& pair) RC_INLINE_LAMBDA {
    store_pair(sums + r * kBlockOutputs + p * 2 * kLanes, pair);
  });
}

// Calls body(row, panel, pointer to their sums) for each row in [first, end) and both panels of a
// block.
template <class Body>
RC_INLINE void for_each_sum(const Matmul& product, int block, int first, int end, float* sums,
                            const Body& body) {
  for (int row = first; row < end; ++row) {
    for (int p = 0; p < 2; ++p)
      body(row, p * product.matrix.blocks + block, sums + row * kBlockOutputs + p * 2 * kLanes);
  }
}

template <class Panel>
void multiply_block_widened(const Matmul& product, int block, float* scratch) {
  const PackedMatrix& matrix = product.matrix;
  float* const sums = scratch + kWidenedInputs * kBlockOutputs;
  const auto start = [&](int row, int panel, float* own) {
    __builtin_prefetch(outputs_of(product, row, panel), 1);
    if (product.epilogue != Epilogue::kGated)
      __builtin_prefetch(outputs_of(product, row, panel) + kLanes, 1);
    store_pair(own, bias_of(matrix, panel));
  };
  const auto finish = [&](int row, int panel, const float* own) {
    write_outputs(product, row, panel, load_pair(own));
  };
  const int tiles = (product.rows + kTileRows - 1) / kTileRows;
  const int stretches = (matrix.inputs + kWidenedInputs - 1) / kWidenedInputs;
  const auto next_after = [&](int panel) {
    return spread_prefetch(matrix.data + (panel + 1) * matrix.panel_bytes, matrix.panel_bytes,
                           static_cast<std::size_t>(tiles) * matrix.inputs);
  };
  Prefetcher upcoming[2] = {next_after(block), next_after(matrix.blocks + block)};
  for (int stretch = 0; stretch < stretches; ++stretch) {
    const int first_input = matrix.inputs * stretch / stretches;
    const int count = matrix.inputs * (stretch + 1) / stretches - first_input;
    const std::byte* packed =
        matrix.data + block * matrix.panel_bytes + first_input * Panel::kStride;
    const Widening<Panel> widening{{packed, packed + matrix.blocks * matrix.panel_bytes},
                                   {scratch}};
    for (int tile = 0, first = 0; tile < tiles; ++tile) {
      const int end = kTileRows + (product.rows - kTileRows) * tile / (tiles - 1);
      if (stretch == 0) for_each_sum(product, block, first, end, sums, start);
      const auto multiply = [&](auto rows, const auto& weights) {
        multiply_widened_tile<rows.value>(product.in + first * product.in_stride + first_input,
                                          product.in_stride, weights, count,
                                          sums + first * kBlockOutputs, upcoming);
      };
      if (tile == 0) {
        multiply(Constant<kTileRows>{}, widening);
      } else {
        with_constant<kTileRows>(end - first, [&](auto rows) { multiply(rows, widening.into); });
      }
      if (stretch + 1 == stretches) for_each_sum(product, block, first, end, sums, finish);
      first = end;
    }
  }
}

template <class Panel>
void multiply_16_bit_block(const Matmul& product, int block, [[maybe_unused]] float* scratch) {
  if constexpr (kWidensOnce) {
    if (product.rows >= kLeastWidenedRows) {
      multiply_block_widened<Panel>(product, block, scratch);
      return;
    }
  }
  multiply_block<Panel>(product, block);
}

}  // namespace
}  // namespace reasoning_core::cpu
