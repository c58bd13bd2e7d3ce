// Each output is one chain of multiply-adds over the inputs, in order. Tiles only choose which
// chains run side by side, so no result depends on the number of rows.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/simd.h"

namespace reasoning_core::cpu {
namespace {

constexpr int kTileRows = min(6, kAccumulators / 2);

// One input's weights in a panel.
struct WeightPair {
  Floats low, high;
};

struct Bf16Panel {
  static constexpr std::size_t kStride = sizeof(Words);
  RC_INLINE static WeightPair read(const std::byte* at) {
    const auto words = load<Words>(at);
    return {bits_as<Floats>(words << 16), bits_as<Floats>(words & 0xffff0000U)};
  }
};

struct F16Panel {
  static constexpr std::size_t kStride = 2 * sizeof(Halves);
  RC_INLINE static WeightPair read(const std::byte* at) {
    return {widen(load<Halves>(at)), widen(load<Halves>(at + sizeof(Halves)))};
  }
};

struct F32Panel {
  static constexpr std::size_t kStride = 2 * sizeof(Floats);
  RC_INLINE static WeightPair read(const std::byte* at) {
    return {load(at), load(at + sizeof(Floats))};
  }
};

RC_INLINE Floats silu(Floats x) { return x / (1 + exp2(min(splat(126), x * -kLog2E))); }

RC_INLINE void write_outputs(const Matmul& product, int row, int panel, WeightPair sums) {
  float* out = product.out + row * product.out_stride;
  if (product.epilogue == Epilogue::kSwiglu) {
    store(out + panel * kLanes, silu(sums.low) * sums.high);
    return;
  }
  out += panel * 2 * kLanes;
  if (product.epilogue == Epilogue::kAdd) {
    sums = {sums.low + load(out), sums.high + load(out + kLanes)};
  }
  store(out, sums.low);
  store(out + kLanes, sums.high);
}

template <class Panel, int kRows, int kPanels>
[[gnu::noinline]] void multiply_tile(const Matmul& product, int first_row, int first_panel,
                                     Prefetcher& upcoming) {
  const PackedMatrix& matrix = product.matrix;
  WeightPair sums[kRows][kPanels];
  RC_UNROLL for (int p = 0; p < kPanels; ++p) {
    const float* bias = matrix.bias ? matrix.bias + (first_panel + p) * 2 * kLanes : nullptr;
    const WeightPair start = bias ? WeightPair{load(bias), load(bias + kLanes)} : WeightPair{};
    RC_UNROLL for (int r = 0; r < kRows; ++r) sums[r][p] = start;
  }
  const float* in = product.in + first_row * product.in_stride;
  const std::byte* weights = matrix.data + first_panel * matrix.panel_bytes;
  Prefetcher prefetcher = upcoming;
  for (std::ptrdiff_t k = 0; k < matrix.inputs; ++k) {
    prefetcher.step();
    RC_UNROLL for (int p = 0; p < kPanels; ++p) {
      const WeightPair pair = Panel::read(weights + p * matrix.panel_bytes + k * Panel::kStride);
      RC_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats x = splat(in[r * product.in_stride + k]);
        sums[r][p] = {fma(x, pair.low, sums[r][p].low), fma(x, pair.high, sums[r][p].high)};
      }
    }
  }
  upcoming = prefetcher;
  RC_UNROLL for (int r = 0; r < kRows; ++r) {
    RC_UNROLL for (int p = 0; p < kPanels; ++p) {
      write_outputs(product, first_row + r, first_panel + p, sums[r][p]);
    }
  }
}

// Few rows take both panels at once, to have enough chains in flight.
constexpr int panels_in_tile(int rows) { return 4 * rows <= kAccumulators ? 2 : 1; }

template <class Panel>
void multiply_block(const Matmul& product, int block) {
  const PackedMatrix& matrix = product.matrix;
  const int tiles = (product.rows + kTileRows - 1) / kTileRows;
  const int passes = tiles * 2 / panels_in_tile(product.rows / tiles);
  const std::size_t block_bytes = 2 * matrix.panel_bytes;
  Prefetcher upcoming = spread_prefetch(matrix.data + (block + 1) * block_bytes, block_bytes,
                                        static_cast<std::size_t>(passes) * matrix.inputs);
  for (int tile = 0; tile < tiles; ++tile) {
    const int first = product.rows * tile / tiles;
    with_constant<kTileRows>(product.rows * (tile + 1) / tiles - first, [&](auto rows) {
      constexpr int kPanels = panels_in_tile(rows.value);
      for (int panel = 0; panel < 2; panel += kPanels) {
        multiply_tile<Panel, rows.value, kPanels>(product, first, 2 * block + panel, upcoming);
      }
    });
  }
}

void matmul_block(const Matmul& product, int block) {
  switch (product.matrix.dtype) {
    case DType::kBf16:
      multiply_block<Bf16Panel>(product, block);
      break;
    case DType::kF16:
      multiply_block<F16Panel>(product, block);
      break;
    case DType::kF32:
      multiply_block<F32Panel>(product, block);
      break;
  }
}

}  // namespace
}  // namespace reasoning_core::cpu
