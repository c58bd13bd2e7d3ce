// Where a recurrent layer keeps its state and its records, within a page's two parts.
#pragma once

#include <algorithm>
#include <cstddef>

#include "base/numeric.h"
#include "cache/page.h"
#include "model/recurrent_spec.h"

namespace reasoning_core {

struct PlaceInPart {
  int slot = 0;
  int offset = 0;
};

// A strip is a unit of memory for each head. The units follow one another through a part's slots,
// and none is split between two.
struct Strip {
  int unit_bytes = 0;
  PlaceInPart first{};
  // The first slot has room for so many units after `first`, and each later one for so many.
  int in_first_slot = 0;
  int in_other_slots = 1;

  constexpr PlaceInPart place_of(int unit) const {
    if (unit < in_first_slot) return {first.slot, first.offset + unit * unit_bytes};
    const int later = unit - in_first_slot;
    return {first.slot + 1 + later / in_other_slots, later % in_other_slots * unit_bytes};
  }
};

// Heads are padded to a multiple of this, and a value's dimensions are stored in blocks of as many.
constexpr int kBlockDims = 32;

// With S the state at the page's start, and G the sum of the page's log-decays up to a position,
// the state at the position t is
//
//   2^G[t] * S  +  the sum over i <= t of  2^(G[t] - G[i]) * strength[i] * k[i] u[i]'
//
// So a position records k, u, its strength and G, and S never changes. All that is stored in
// float16 is rounded before its own row uses it, so a row gets the same bits from records as from
// rows.
struct RecurrentLayout {
  RecurrentLayout() = default;
  explicit RecurrentLayout(const RecurrentSpec& spec)
      : padded_key(round_up(spec.key_dim, kBlockDims)),
        padded_value(round_up(spec.value_dim, kBlockDims)),
        strengths_at(2 * kPageTokens * padded_value),
        decays_at(strengths_at + 4 * kPageTokens),
        decay_stride(spec.decays_in_head() > 1 ? padded_key : 1),
        states{4 * spec.key_dim * padded_value},
        key_tails{2 * (spec.taps - 1) * padded_key},
        value_tails{2 * (spec.taps - 1) * padded_value},
        key_inputs{2 * kPageTokens * padded_key},
        value_inputs{2 * kPageTokens * padded_value},
        keys{2 * kPageTokens * padded_key},
        updates{decays_at + 4 * kPageTokens * decay_stride} {}

  std::size_t largest_unit() const {
    return std::max({states.unit_bytes, keys.unit_bytes, updates.unit_bytes});
  }

  int padded_key = 0;
  int padded_value = 0;
  // These are offsets in bytes within a unit of `updates`, and the floats of G for each position.
  int strengths_at = 0;
  int decays_at = 0;
  int decay_stride = 0;

  // These three are in the state part. A value head's S is float32: [block][key_dim][kBlockDims].
  // A tail has the convolution's last inputs in float16, [taps - 1][padded], so that a checkpoint
  // needs no records. The queries' heads come before the keys'.
  Strip states, key_tails, value_tails;
  // These four are in the recent part. The first three are float16, [position][padded]: the inputs
  // of the convolution, and then k.
  Strip key_inputs, value_inputs, keys;
  // A value head has u in float16, [block][position][kBlockDims], then the strengths, and then G.
  Strip updates;
};

}  // namespace reasoning_core
