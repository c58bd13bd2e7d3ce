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
  static constexpr bool kIsInteger = is_integer(kCodes);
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

RC_DEVICE Word both_halves(float value) { return pack_halves(value, value); }

// Returns the bit of each half at which load_codes() leaves a pair of codes. An integer in a byte's
// high nibble stays there, which saves a shift.
template <class F>
constexpr int code_place(int pair) {
  return F::kIsInteger && F::kBits < 8 ? pair % 2 * 4 : 0;
}

// Gives this lane's eight pairs of codes, each in a word's two halves.
template <class F>
RC_DEVICE void load_codes(const std::byte* group, Word (&pairs)[8]) {
  if constexpr (F::kBits == 8) {
    const auto bytes = load<Chunk>(group + lane_index() * kChunkBytes);
    RC_UNROLL for (int i = 0; i < 8; ++i) pairs[i] =
        bytes.words[i / 2] >> (i % 2 * 8) & 0xff * kBothHalves;
  } else {
    const auto nibbles = load<FourHalves>(group + lane_index() * sizeof(FourHalves));
    RC_UNROLL for (int i = 0; i < 8; ++i) {
      const Word word = (i < 4 ? nibbles.low : nibbles.high) >> (i % 4 * 4 - code_place<F>(i));
      pairs[i] = word & 0xf * kBothHalves << code_place<F>(i);
    }
  }
  if constexpr (F::kBits == 5) {
    const Word bits = load<Half>(group + kHighBitsOffset + lane_index() * sizeof(Half));
    const Word apart = (bits & 0xff) | (bits >> 8) << 16;
    RC_UNROLL for (int i = 0; i < 8; ++i) pairs[i] |= (apart >> i & kBothHalves)
                                                      << (4 + code_place<F>(i));
  } else if constexpr (F::kBits == 6) {
    const auto bits = load<Word>(group + kHighBitsOffset + lane_index() * sizeof(Word));
    RC_UNROLL for (int i = 0; i < 8; ++i) pairs[i] |= (bits >> (2 * i) & 3 * kBothHalves)
                                                      << (4 + code_place<F>(i));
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

// The bits of a small integer are a float16 that is 2^24 times smaller. No float16 is large enough
// to undo that, so levels and zeros stay kLevelShrinkage times too small, and the scales make up
// for it. All of this is exact, since no scale reaches 2.
constexpr float kLargestPowerOfTwo = 1 << 15;
constexpr float kLevelShrinkage = 1 << 9;

// Returns the zeros of the lane's two outputs, shrunk and negated.
template <class F>
RC_DEVICE Word load_zeros(const std::byte* group, Word stored_scales) {
  if constexpr (F::kScales == Scales::kPacked) {
    return multiply_halves(stored_scales & kPackedZeroMask * kBothHalves,
                           both_halves(-F::kZeroStep * kLargestPowerOfTwo));
  } else if constexpr (F::kScales == Scales::kF16AndZero) {
    const Word bytes =
        load<Half>(group + F::kScalesAt + kZerosAfterScales + lane_index() / 4 * sizeof(Half));
    return multiply_halves((bytes & 0xff) | (bytes >> 8) << 16, both_halves(-kLargestPowerOfTwo));
  } else {
    return both_halves(-F::kUsualZero / kLevelShrinkage);
  }
}

// In the next two functions, `stored` has 16 bits of scale for each of the lane's two outputs. The
// even pairs belong to the first output, and the odd pairs to the second.
template <class F>
RC_DEVICE void widen_integers(const std::byte* group, Word stored, Word (&pairs)[8]) {
  const Word zeros = load_zeros<F>(group, stored);
  if constexpr (F::kScales == Scales::kPacked)
    stored = (stored & ~(kPackedZeroMask * kBothHalves)) >> kPackedScaleShift;
  const Word scales = multiply_halves(stored, both_halves(kLevelShrinkage));
  RC_UNROLL for (int i = 0; i < 8; ++i) {
    const Word unit = both_halves(kLargestPowerOfTwo / static_cast<float>(1 << code_place<F>(i)));
    pairs[i] = multiply_halves(multiply_add_halves(pairs[i], unit, repeat_half(zeros, i % 2 != 0)),
                               repeat_half(scales, i % 2 != 0));
  }
}

template <class F>
RC_DEVICE void widen_floats(Word stored, Word (&pairs)[8]) {
  RC_UNROLL for (int i = 0; i < 8; ++i) {
    const Word scales = F::kScales == Scales::kFp8 ? widen_fp8(stored >> (i / 4 * 8)) : stored;
    pairs[i] = multiply_halves(F::kCodes == Codes::kFp8 ? widen_fp8(pairs[i]) : widen_fp4(pairs[i]),
                               repeat_half(scales, i % 2 != 0));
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
    if constexpr (F::kIsInteger) {
      widen_integers<F>(group, scales, pairs);
    } else {
      widen_floats<F>(scales, pairs);
    }
    RC_UNROLL for (int i = 0; i < 8; ++i) operands[i / 4][i % 4] = pairs[i];
  }
}

// Turns widened weights into operands of `type`. Plain weights have that type already.
template <int kGroups>
RC_DEVICE void round_to(OperandType type, Scales scales, Word (&operands)[kGroups][2][4]) {
  if (type == OperandType::kF16 || scales == Scales::kNone) return;
  RC_UNROLL for (int i = 0; i < 8 * kGroups; ++i) {
    Word& pair = operands[i / 8][i / 4 % 2][i % 4];
    pair = pack_bfloats(low_half(pair), high_half(pair));
  }
}

// Gives the operands of every kStride-th group from `first` on, in `type`.
template <int kStride = 1, int kGroups>
RC_DEVICE void load_groups(WeightFormat format, OperandType type, const std::byte* first,
                           Word (&operands)[kGroups][2][4]) {
  with_gpu_format(format, [&]<class F>(F /*format*/) {
    RC_UNROLL for (int i = 0; i < kGroups; ++i)
        load_weights<F>(first + i * kStride * F::kGroupBytes, operands[i]);
  });
  round_to(type, format.scales, operands);
}

}  // namespace reasoning_core::cuda
