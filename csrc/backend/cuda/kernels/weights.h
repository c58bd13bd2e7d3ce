// Widens groups of a PackedMatrix to operands, in registers. backend/cuda/layout.h says where the
// codes and the scales lie.
#pragma once

#include "backend/cuda/kernels/common.h"

namespace reasoning_core::cuda {

// A kernel has code for each of kQuantisedFormats, and last for plain 16-bit weights.
template <int kIndex>
struct GpuFormat {
  static constexpr WeightFormat kFormat = kIndex < kQuantisedFormatCount
                                              ? kQuantisedFormats[kIndex % kQuantisedFormatCount]
                                              : kF16Format;
  static constexpr Codes kCodes = kFormat.codes;
  static constexpr Scales kScales = kFormat.scales;
  static constexpr int kBits = code_bits(kCodes);
  static constexpr int kUsualZero = usual_zero(kCodes);
  static constexpr float kZeroStep = packed_zero_step(kCodes);
  static constexpr int kScalesAt = scales_offset(kFormat);
  static constexpr int kGroupBytes = group_bytes(kFormat);
};

// Calls body(GpuFormat) for a format that is known only at run time. One kernel serves every
// format, since a kernel for each would take minutes to compile.
template <int kIndex = 0, class Body>
RC_DEVICE void with_gpu_format(WeightFormat format, const Body& body) {
  using F = GpuFormat<kIndex>;
  if (kIndex == 0 && format.scales == Scales::kNone) {
    body(GpuFormat<kQuantisedFormatCount>{});
  } else if (format.codes == F::kCodes && format.scales == F::kScales) {
    body(F{});
  } else if constexpr (kIndex + 2 < kQuantisedFormatCount) {
    with_gpu_format<kIndex + 1>(format, body);
  } else {
    body(GpuFormat<kIndex + 1>{});
  }
}

// Multiplying 16 bits by this repeats them in both halves of a word.
constexpr Word kBothHalves = 0x00010001;
// This is the half 1,024. With a number below 1,024 in its low bits, it is their sum.
constexpr Word kHalfOf1024 = 0x6400;

// Gives this lane's eight pairs of codes, each in the low bits of a word's two halves.
template <class F>
RC_DEVICE void load_codes(const std::byte* group, Word (&pairs)[8]) {
  if constexpr (F::kBits == 8) {
    const auto bytes = load<Chunk>(group + lane_index() * kChunkBytes);
    RC_UNROLL for (int i = 0; i < 8; ++i) pairs[i] =
        bytes.words[i / 2] >> (i % 2 * 8) & 0xff * kBothHalves;
  } else {
    const auto nibbles = load<FourHalves>(group + lane_index() * sizeof(FourHalves));
    RC_UNROLL for (int i = 0; i < 8; ++i) {
      pairs[i] = (i < 4 ? nibbles.low : nibbles.high) >> (i % 4 * 4) & 0xf * kBothHalves;
    }
  }
  if constexpr (F::kBits == 5) {
    const Word bits = load<Half>(group + kHighBitsOffset + lane_index() * sizeof(Half));
    const Word apart = (bits & 0xff) | (bits >> 8) << 16;
    RC_UNROLL for (int i = 0; i < 8; ++i) pairs[i] |= (apart >> i & kBothHalves) << 4;
  } else if constexpr (F::kBits == 6) {
    const auto bits = load<Word>(group + kHighBitsOffset + lane_index() * sizeof(Word));
    RC_UNROLL for (int i = 0; i < 8; ++i) pairs[i] |= (bits >> (2 * i) & 3 * kBothHalves) << 4;
  }
}

// Returns the halves that two E4M3 codes stand for, divided by kFp8Shrinkage.
RC_DEVICE Word widen_fp8(Word pair) {
  return (pair & 0x7f * kBothHalves) << kFp8Shift | (pair & 0x80 * kBothHalves) << 8;
}

// A float16 with the sign, exponent and mantissa of an E2M1 code is 2^14 times smaller.
RC_DEVICE Word widen_fp4(Word pair) {
  constexpr Word kHalfOf16384 = 0x7400;
  return multiply_halves((pair & 7 * kBothHalves) << 9 | (pair & 8 * kBothHalves) << 12,
                         kHalfOf16384 * kBothHalves);
}

// Returns the weights for a pair of codes. `stored` is the 16 bits of their output's scale, and
// `step` says which half of the group they are in.
template <class F>
RC_DEVICE Word widen_pair(Word pair, Word stored, Word zero, int step) {
  if constexpr (F::kScales == Scales::kFp8) {
    return multiply_halves(widen_fp4(pair), widen_fp8((stored >> (8 * step) & 0xff) * kBothHalves));
  } else if constexpr (F::kScales == Scales::kPacked) {
    const float fraction = static_cast<float>(stored & kPackedZeroMask) * F::kZeroStep;
    const Word levels =
        subtract_halves(pair | kHalfOf1024 * kBothHalves, kHalfOf1024 * kBothHalves);
    return multiply_halves(subtract_halves(levels, pack_halves(fraction, fraction)),
                           ((stored & ~kPackedZeroMask) >> kPackedScaleShift) * kBothHalves);
  } else if constexpr (F::kCodes == Codes::kFp8 || F::kCodes == Codes::kFp4) {
    return multiply_halves(F::kCodes == Codes::kFp8 ? widen_fp8(pair) : widen_fp4(pair),
                           stored * kBothHalves);
  } else {
    return multiply_halves(
        subtract_halves(pair | kHalfOf1024 * kBothHalves, (kHalfOf1024 + zero) * kBothHalves),
        stored * kBothHalves);
  }
}

// Gives the group's two A operands of mma(), without the outputs' factors.
template <class F>
RC_DEVICE void load_weights(const std::byte* group, Word (&operands)[2][4]) {
  if constexpr (F::kScales == Scales::kNone) {
    RC_UNROLL for (int step = 0; step < 2; ++step) {
      const auto halves = load<Chunk>(group + (step * kWarpLanes + lane_index()) * kChunkBytes);
      RC_UNROLL for (int i = 0; i < 4; ++i) operands[step][i] = halves.words[i];
    }
  } else {
    Word pairs[8];
    load_codes<F>(group, pairs);
    const auto scales = load<Word>(group + F::kScalesAt + lane_index() / 4 * sizeof(Word));
    Word zeros = F::kUsualZero * 0x101;
    if constexpr (F::kScales == Scales::kF16AndZero)
      zeros =
          load<Half>(group + F::kScalesAt + kZerosAfterScales + lane_index() / 4 * sizeof(Half));
    RC_UNROLL for (int i = 0; i < 8; ++i) {
      operands[i / 4][i % 4] = widen_pair<F>(pairs[i], scales >> (i % 2 * 16) & 0xffff,
                                             zeros >> (i % 2 * 8) & 0xff, i / 4);
    }
  }
}

// Gives the operands of every kStride-th group from `first` on, in `type`. Plain weights have that
// type already.
template <int kStride = 1, int kGroups>
RC_DEVICE void load_groups(WeightFormat format, OperandType type, const std::byte* first,
                           Word (&operands)[kGroups][2][4]) {
  with_gpu_format(format, [&]<class F>(F /*format*/) {
    RC_UNROLL for (int i = 0; i < kGroups; ++i)
        load_weights<F>(first + i * kStride * F::kGroupBytes, operands[i]);
  });
  if (type == OperandType::kF16 || format.scales == Scales::kNone) return;
  RC_UNROLL for (int i = 0; i < 8 * kGroups; ++i) {
    Word& pair = operands[i / 8][i / 4 % 2][i % 4];
    pair = pack_bfloats(low_half(pair), high_half(pair));
  }
}

}  // namespace reasoning_core::cuda
