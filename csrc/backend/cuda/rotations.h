#pragma once

#include <vector>

#include "backend/cuda/layout.h"
#include "backend/key_smoothing.h"

namespace reasoning_core::cuda {

// Returns the table of rotations for the first `pages` pages; see backend/key_smoothing.h. Pairs
// that RoPE leaves alone are zero in it.
inline std::vector<Half> rotation_table(const Rope& rope, int padded_dim, int pages) {
  std::vector<Half> table(std::size_t{1} * pages * kPageTokens * padded_dim);
  for (int position = 0; position < pages * kPageTokens; ++position) {
    for (int pair = 0; pair < count_of(rope.frequencies); ++pair) {
      const auto [cosine, sine] = rotation_at(rope, position, pair);
      table[rotation_place(padded_dim, position, pair)] = cosine;
      table[rotation_place(padded_dim, position, padded_dim / 2 + pair)] = sine;
    }
  }
  return table;
}

}  // namespace reasoning_core::cuda
