// Transposes small matrices of bytes or of 16-bit numbers.
#pragma once

#include "backend/cpu/kernels/simd.h"

namespace reasoning_core::cpu {
namespace {

// Three rounds of interleaving the first four rows with the last four transpose eight rows.
template <class Element>
RC_INLINE void transpose_eight(const Element* from, Element* to, int stride) {
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores the attribute in an alias of a dependent type.
  typedef Element Eight __attribute__((vector_size(8 * sizeof(Element))));
  Eight rows[8];
  RC_UNROLL for (int i = 0; i < 8; ++i) rows[i] = load<Eight>(from + i * stride);
  RC_UNROLL for (int round = 0; round < 3; ++round) {
    Eight next[8];
    RC_UNROLL for (int i = 0; i < 4; ++i) {
#if defined(__clang__)
      next[2 * i] = __builtin_shufflevector(rows[i], rows[4 + i], 0, 8, 1, 9, 2, 10, 3, 11);
      next[2 * i + 1] = __builtin_shufflevector(rows[i], rows[4 + i], 4, 12, 5, 13, 6, 14, 7, 15);
#else
      next[2 * i] = __builtin_shuffle(rows[i], rows[4 + i], Eight{0, 8, 1, 9, 2, 10, 3, 11});
      next[2 * i + 1] = __builtin_shuffle(rows[i], rows[4 + i], Eight{4, 12, 5, 13, 6, 14, 7, 15});
#endif
    }
    RC_UNROLL for (int i = 0; i < 8; ++i) rows[i] = next[i];
  }
  RC_UNROLL for (int i = 0; i < 8; ++i) store(to + i * stride, rows[i]);
}

template <int kSize, class Element>
void transpose_square(const Element* from, Element* to) {
  static_assert(kSize % 8 == 0);
  for (int row = 0; row < kSize; row += 8) {
    for (int column = 0; column < kSize; column += 8)
      transpose_eight(from + row * kSize + column, to + column * kSize + row, kSize);
  }
}

}  // namespace
}  // namespace reasoning_core::cpu
