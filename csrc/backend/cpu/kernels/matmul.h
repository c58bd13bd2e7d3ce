// These kernels multiply rows of activations by a PackedMatrix of floats. backend/cpu/kernels.h
// describes how the matrix is divided into panels and blocks.
//
// Each output is computed as one "chain" of multiply-adds over the inputs, in order. With FP8
// weights there is one chain for each group of inputs that shares a scale, and the groups are
// scaled and added in order. Tiling only chooses which chains run side by side, so no result
// depends on the number of rows.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/activation.h"
#include "backend/cpu/kernels/simd.h"

namespace reasoning_core::cpu {
namespace {

constexpr int kTileRows = min(6, kAccumulators / 2);
// With few rows, weights are prefetched this far ahead. A prefetch much further ahead competes with
// the hardware's own.
constexpr std::size_t kNearPrefetchBytes = 768;

// A WeightPair has one value for each output of a panel, in two vectors. It holds either one
// input's weights or one row's sums.
struct WeightPair {
  Floats low, high;
};

// Each of the Panel types below reads one format of weights. read() widens one input's weights to
// floats, kStride is their size in bytes, and kScaled says whether each group of inputs has scales.
struct Bf16Panel {
  static constexpr bool kScaled = false;
  static constexpr std::size_t kStride = sizeof(Words);
  RC_INLINE static WeightPair read(const std::byte* at) {
    const auto words = load<Words>(at);
    return {bits_as<Floats>(words << 16), bits_as<Floats>(words & 0xffff0000U)};
  }
};

struct F16Panel {
  static constexpr bool kScaled = false;
  static constexpr std::size_t kStride = 2 * sizeof(Halves);
  RC_INLINE static WeightPair read(const std::byte* at) {
    return {widen(load<Halves>(at)), widen(load<Halves>(at + sizeof(Halves)))};
  }
};

struct F32Panel {
  static constexpr bool kScaled = false;
  static constexpr std::size_t kStride = 2 * sizeof(Floats);
  RC_INLINE static WeightPair read(const std::byte* at) {
    return {load(at), load(at + sizeof(Floats))};
  }
};

// Returns each E4M3 code's value divided by kFp8Shrinkage, by way of a float16 with the same bits.
RC_INLINE Floats load_fp8(const std::byte* at) {
  constexpr std::uint16_t kSignAndCode = 0xbf80;
  return widen((load_int8_as_int16(at) << kFp8Shift) & kSignAndCode);
}

struct Fp8Panel {
  static constexpr bool kScaled = true;
  static constexpr std::size_t kStride = 2 * sizeof(Bytes);
  RC_INLINE static WeightPair read(const std::byte* at) {
    return {load_fp8(at), load_fp8(at + sizeof(Bytes))};
  }
};

RC_INLINE WeightPair load_pair(const float* from) { return {load(from), load(from + kLanes)}; }

RC_INLINE WeightPair bias_of(const PackedMatrix& matrix, int panel) {
  return matrix.bias ? load_pair(matrix.bias + panel * 2 * kLanes) : WeightPair{};
}

// Turns the sums of a quantised panel into its outputs.
RC_INLINE WeightPair apply_factors(const PackedMatrix& matrix, int panel, WeightPair sums) {
  const WeightPair factors = load_pair(matrix.factors + panel * 2 * kLanes);
  const WeightPair bias = bias_of(matrix, panel);
  return {fma(sums.low, factors.low, bias.low), fma(sums.high, factors.high, bias.high)};
}

RC_INLINE float* outputs_of(const Matmul& product, int row, int panel) {
  const int width = product.epilogue == Epilogue::kGated ? kLanes : 2 * kLanes;
  return product.out + row * product.out_stride + panel * width;
}

RC_INLINE void write_outputs(const Matmul& product, int row, int panel, WeightPair sums) {
  float* out = outputs_of(product, row, panel);
  if (product.epilogue == Epilogue::kGated) {
    store(out, activate(product.activation, sums.low, sums.high));
    return;
  }
  if (product.epilogue == Epilogue::kAdd) {
    sums = {sums.low * product.multiplier + load(out),
            sums.high * product.multiplier + load(out + kLanes)};
  } else if (product.epilogue == Epilogue::kGate) {
    sums = {activate(product.activation, load(out), sums.low),
            activate(product.activation, load(out + kLanes), sums.high)};
  } else if (product.epilogue == Epilogue::kSquaredRelu) {
    sums = {squared_relu(sums.low), squared_relu(sums.high)};
  }
  store(out, sums.low);
  store(out + kLanes, sums.high);
}

// A Tile holds, in registers, the running sums of kRows rows for the outputs of kPanels panels.
template <int kRows, int kPanels>
struct Tile {
  WeightPair sums[kRows][kPanels];

  template <class Body>
  RC_INLINE void for_each(const Body& body) {
    RC_UNROLL for (int r = 0; r < kRows; ++r) {
      RC_UNROLL for (int p = 0; p < kPanels; ++p) body(r, p, sums[r][p]);
    }
  }
};

// Operands holds a tile's current positions in the activations and the weights.
template <int kPanels>
struct Operands {
  const float* in;
  std::ptrdiff_t in_stride;
  const std::byte* weights;
  std::size_t panel_stride;
  Prefetcher prefetchers[kPanels];
};

// Adds input * weights to the sums. A full tile leaves AVX2 no register to spare, and left to
// itself GCC spills sums after the slightest change to the code around it, which halves the speed.
template <int kRows>
RC_INLINE void add_products(WeightPair& sums, const float& input, WeightPair weights) {
#if defined(RC_ISA_AVX2)
  if constexpr (kRows + 1 >= kTileRows) {
    Floats x;
    asm("vbroadcastss %[input], %[x]\n\t"
        "vfmadd231ps %[x], %[w0], %[s0]\n\t"
        "vfmadd231ps %[x], %[w1], %[s1]"
        : [s0] "+x"(sums.low), [s1] "+x"(sums.high), [x] "=&x"(x)
        : [input] "m"(input), [w0] "x"(weights.low), [w1] "x"(weights.high));
    return;
  }
#endif
  sums = {fma(splat(input), weights.low, sums.low), fma(splat(input), weights.high, sums.high)};
}

// Adds the products of the next `count` inputs to the tile, and advances `at` past them.
template <class Panel, int kRows, int kPanels>
RC_INLINE void accumulate(Tile<kRows, kPanels>& tile, Operands<kPanels>& at, std::ptrdiff_t count) {
  const auto add_input = [&](std::ptrdiff_t k) RC_INLINE_LAMBDA {
    RC_UNROLL for (int p = 0; p < kPanels; ++p) {
      const WeightPair pair = Panel::read(at.weights + p * at.panel_stride + k * Panel::kStride);
      RC_UNROLL for (int r = 0; r < kRows; ++r) {
        add_products<kRows>(tile.sums[r][p], at.in[r * at.in_stride + k], pair);
      }
    }
  };
  constexpr int kInputsInLine = min(4, max(1, kCacheLine / static_cast<int>(Panel::kStride)));
  std::ptrdiff_t k = 0;
  for (; k + kInputsInLine <= count; k += kInputsInLine) {
    RC_UNROLL for (Prefetcher& prefetcher : at.prefetchers) prefetcher.step(kInputsInLine);
    RC_UNROLL for (int i = 0; i < kInputsInLine; ++i) add_input(k + i);
  }
  for (; k < count; ++k) add_input(k);
  at.in += count;
  at.weights += count * Panel::kStride;
}

template <class Panel, int kRows, int kPanels>
RC_INLINE void accumulate_scaled(Tile<kRows, kPanels>& tile, Operands<kPanels>& at,
                                 const PackedMatrix& matrix) {
  for (int left = matrix.inputs; left > 0; left -= matrix.scale_inputs) {
    const std::byte* scales = at.weights;
    at.weights += F16Panel::kStride;
    Tile<kRows, kPanels> group{};
    accumulate<Panel>(group, at, min(left, matrix.scale_inputs));
    tile.for_each([&](int r, int p, WeightPair& sums) RC_INLINE_LAMBDA {
      const WeightPair scale = F16Panel::read(scales + p * at.panel_stride);
      const WeightPair part = group.sums[r][p];
      sums = {fma(part.low, scale.low, sums.low), fma(part.high, scale.high, sums.high)};
    });
  }
}

template <class Panel, int kRows, int kPanels>
[[gnu::noinline]] void multiply_tile(const Matmul& product, int first_row, int first_panel,
                                     Prefetcher* upcoming) {
  const PackedMatrix& matrix = product.matrix;
  Tile<kRows, kPanels> tile{};
  // Other cores have read the cache lines of the outputs. Gaining write access to them takes as
  // long as a cache miss, so it is requested before the arithmetic.
  tile.for_each([&](int r, int p, WeightPair& /*sums*/) RC_INLINE_LAMBDA {
    __builtin_prefetch(outputs_of(product, first_row + r, first_panel + p * matrix.blocks), 1);
  });
  Operands<kPanels> at{product.in + first_row * product.in_stride,
                       product.in_stride,
                       matrix.data + first_panel * matrix.panel_bytes,
                       matrix.blocks * matrix.panel_bytes,
                       {}};
  RC_UNROLL for (int p = 0; p < kPanels; ++p) at.prefetchers[p] = upcoming[p];
  if constexpr (Panel::kScaled) {
    accumulate_scaled<Panel>(tile, at, matrix);
    tile.for_each([&](int /*r*/, int p, WeightPair& sums) RC_INLINE_LAMBDA {
      sums = apply_factors(matrix, first_panel + p * matrix.blocks,
                           {sums.low * kFp8Shrinkage, sums.high * kFp8Shrinkage});
    });
  } else {
    tile.for_each([&](int /*r*/, int p, WeightPair& sums) RC_INLINE_LAMBDA {
      sums = bias_of(matrix, first_panel + p * matrix.blocks);
    });
    accumulate<Panel>(tile, at, matrix.inputs);
  }
  RC_UNROLL for (int p = 0; p < kPanels; ++p) upcoming[p] = at.prefetchers[p];
  tile.for_each([&](int r, int p, const WeightPair& sums) RC_INLINE_LAMBDA {
    write_outputs(product, first_row + r, first_panel + p * matrix.blocks, sums);
  });
}

// A tile takes both panels of a block at once if their sums and weights fit in the registers, since
// that keeps more independent chains in flight.
constexpr int panels_in_tile(int rows) { return 4 * (rows + 1) + 2 <= kRegisters ? 2 : 1; }

template <class Panel>
void multiply_block(const Matmul& product, int block) {
  const PackedMatrix& matrix = product.matrix;
  const int tiles = (product.rows + kTileRows - 1) / kTileRows;
  // With few rows the product is bound by memory, and a prefetch just ahead works best. With more
  // rows there is time to fetch the whole next panel during the arithmetic.
  const std::size_t lead = product.rows <= 2 ? kNearPrefetchBytes : matrix.panel_bytes;
  const auto next_after = [&](int panel) {
    return spread_prefetch(matrix.data + panel * matrix.panel_bytes + lead, matrix.panel_bytes,
                           static_cast<std::size_t>(tiles) * matrix.inputs);
  };
  Prefetcher upcoming[2] = {next_after(block), next_after(matrix.blocks + block)};
  for (int tile = 0; tile < tiles; ++tile) {
    const int first = product.rows * tile / tiles;
    with_constant<kTileRows>(product.rows * (tile + 1) / tiles - first, [&](auto rows) {
      constexpr int kPanels = panels_in_tile(rows.value);
      for (int p = 0; p < 2; p += kPanels) {
        multiply_tile<Panel, rows.value, kPanels>(product, first, p * matrix.blocks + block,
                                                  &upcoming[p]);
      }
    });
  }
}

}  // namespace
}  // namespace reasoning_core::cpu
