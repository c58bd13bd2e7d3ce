// How a backend keeps a matrix in memory. In a quantised format, each weight is a small code, and
// each group of an output's inputs has a scale and a zero. The weight that a code stands for is
//
//   the output's factor * the group's scale * (the code's level - the group's zero).
//
// The factor is a float32. It brings the output's largest scale close to 1, so that scales need few
// bits. Where the codes and the scales lie is each device's own affair.
#pragma once

#include <cstddef>
#include <cstdint>

namespace reasoning_core {

// An integer code is unsigned, and is its own level. FP8 is E4M3, and FP4 is E2M1.
enum class Codes : std::int16_t { kBf16, kF16, kF32, kInt8, kInt6, kInt5, kInt4, kFp8, kFp4 };

// This says how a group's scale and zero are stored. A zero that is not stored is the middle code
// for integers, and 0 for floats.
enum class Scales : std::int16_t {
  // The codes are the weights themselves.
  kNone,
  kF16,
  // A float16 scale comes with a byte that holds a whole zero.
  kF16AndZero,
  // The top nine of 16 bits are a scale, and the rest are the zero in 128ths of the codes' range.
  kPacked,
  // One byte holds an E4M3 scale, for a group of only 16 inputs.
  kFp8,
};

// It is 32 bits wide so that CUDA's kernel arguments, which are compared as bytes, have no padding.
struct WeightFormat {
  Codes codes = Codes::kF32;
  Scales scales = Scales::kNone;

  bool operator==(const WeightFormat&) const = default;
};

constexpr WeightFormat kInt8Format{Codes::kInt8, Scales::kF16};
constexpr WeightFormat kInt6Format{Codes::kInt6, Scales::kPacked};
constexpr WeightFormat kInt5Format{Codes::kInt5, Scales::kPacked};
constexpr WeightFormat kInt4Format{Codes::kInt4, Scales::kPacked};

// Every device has kernels for each of these. The first four are made while a model loads, and the
// others come only from published checkpoints.
constexpr WeightFormat kQuantisedFormats[] = {
    kInt8Format,
    kInt6Format,
    kInt5Format,
    kInt4Format,
    {Codes::kInt8, Scales::kF16AndZero},
    {Codes::kInt4, Scales::kF16},
    {Codes::kInt4, Scales::kF16AndZero},
    {Codes::kFp8, Scales::kF16},
    {Codes::kFp4, Scales::kF16},
    {Codes::kFp4, Scales::kFp8},
};
constexpr int kQuantisedFormatCount = sizeof kQuantisedFormats / sizeof(WeightFormat);

// Codes are laid out in groups of this many inputs. A scale covers one or more whole groups, except
// that one of Scales::kFp8 covers half of a group.
constexpr int kScaleGroup = 32;

constexpr int code_bits(Codes codes) {
  constexpr int kBits[] = {16, 16, 32, 8, 6, 5, 4, 8, 4};
  return kBits[static_cast<int>(codes)];
}

// Returns the bytes that one scale takes with its zero.
constexpr int scale_bytes(Scales scales) {
  constexpr int kBytes[] = {0, 2, 3, 2, 1};
  return kBytes[static_cast<int>(scales)];
}

constexpr bool is_integer(Codes codes) { return codes >= Codes::kInt8 && codes <= Codes::kInt4; }
constexpr bool stores_zeros(Scales scales) {
  return scales == Scales::kF16AndZero || scales == Scales::kPacked;
}

// Returns the zero of a format that stores none.
constexpr int usual_zero(Codes codes) {
  return is_integer(codes) ? 1 << (code_bits(codes) - 1) : 0;
}

// Each kind of scale is a float16 once its bits are moved into place. For Scales::kFp8, that
// float16 is 256 times smaller than the E4M3, which the factor makes up for.
constexpr int kPackedZeroBits = 7;
constexpr int kPackedZeroMask = (1 << kPackedZeroBits) - 1;
constexpr int kPackedScaleShift = 2;
constexpr int kFp8Shift = 7;
constexpr float kFp8Shrinkage = 256;

// Returns what one step of a packed zero is worth, in levels.
constexpr float packed_zero_step(Codes codes) {
  return static_cast<float>(1 << code_bits(codes)) / (1 << kPackedZeroBits);
}

// How a backend keeps keys and values. In kInt8, each head has a scale for each position.
enum class KvFormat : std::int16_t { kF16, kInt8 };

}  // namespace reasoning_core
