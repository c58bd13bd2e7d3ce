// Multiplies a few rows of floats by a matrix that is a page wide. Attention uses this for keys and
// values, and the recurrence for its states.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/simd.h"

namespace reasoning_core::cpu {
namespace {

constexpr int kPageVectors = kPageTokens / kLanes;
// A register tile holds the sums of kTileQueries queries by kTileVectors vectors. It covers a
// page's kPageVectors vectors in one or more passes.
constexpr int kTileVectors = min(kPageVectors, kAccumulators / 2);
constexpr int kTileQueries = min(6, kAccumulators / kTileVectors);

RC_INLINE Floats read_kv(const std::int8_t* at) { return load_int8(at); }
RC_INLINE Floats read_kv(const std::uint16_t* at) { return widen(load<Halves>(at)); }
RC_INLINE Floats read_kv(const float* at) { return load(at); }

// Rows is a view of a matrix of floats. It must fit in two registers, because a larger argument is
// passed on the stack, and reading it back from there stalls for longer than a page's softmax
// takes.
struct Rows {
  float* data;
  std::ptrdiff_t stride;

  RC_INLINE float* operator[](std::ptrdiff_t row) const { return data + row * stride; }
  RC_INLINE Rows from(std::ptrdiff_t row) const { return {(*this)[row], stride}; }
};

struct Extent {
  int depth, width;
};

// Computes c[query][width] = a[query][depth] * b for kQueries queries. If kAdd is true, the product
// is added to c instead. b is [width / kPageTokens][kPageTokens or depth][kPageTokens], and depth
// is at least 1.
template <int kQueries, bool kAdd, class Element>
[[gnu::noinline]] void multiply_page_tile(Rows a, Rows c, const Element* b, Extent extent,
                                          Prefetcher& upcoming) {
  Prefetcher prefetcher = upcoming;
  for (int column = 0; column < extent.width; column += kTileVectors * kLanes) {
    Floats sums[kQueries][kTileVectors];
    RC_UNROLL for (int q = 0; q < kQueries; ++q) {
      RC_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        sums[q][v] = kAdd ? load(c[q] + column + v * kLanes) : Floats{};
        settle(sums[q][v]);
      }
    }
    const int within = column % kPageTokens;
    const Element* from = b + (column - within) * kPageTokens + within;
    std::ptrdiff_t k = 0;
    do {
      prefetcher.step();
      RC_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Floats widened = read_kv(from + v * kLanes);
        RC_UNROLL for (int q = 0; q < kQueries; ++q) {
          sums[q][v] = fma(splat(a[q][k]), widened, sums[q][v]);
        }
      }
      from += kPageTokens;
    } while (++k < extent.depth);
    RC_UNROLL for (int q = 0; q < kQueries; ++q) {
      RC_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        settle(sums[q][v]);
        store(c[q] + column + v * kLanes, sums[q][v]);
      }
    }
  }
  upcoming.address = prefetcher.address;
}

// The queries are shared out evenly, since a tile of one query waits for its own sums.
template <bool kAdd, class Element>
RC_INLINE void multiply_page(Rows a, Rows c, int queries, const Element* b, Extent extent,
                             Prefetcher& upcoming) {
  for (int first = 0; first < queries;) {
    const int left = queries - first;
    const int size =
        left > kTileQueries && left < 2 * kTileQueries ? left / 2 : min(left, kTileQueries);
    with_constant<kTileQueries>(size, [&](auto count) RC_INLINE_LAMBDA {
      multiply_page_tile<count.value, kAdd>(a.from(first), c.from(first), b, extent, upcoming);
    });
    first += size;
  }
}

}  // namespace
}  // namespace reasoning_core::cpu
