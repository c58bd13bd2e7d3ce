// These kernels multiply by a PackedMatrix of integers or FP4, in integer arithmetic.
//
// Each row's activations are first rounded to bytes, with a scale for each group of inputs. A
// group's sum of products is an exact integer, and each output adds its scaled groups in order. So
// no result depends on the number of rows, or on which integer instructions there are.
//
// A group's weights are unpacked into registers once, and all the rows stream past them. The rows'
// running totals stay in the first-level cache.
#pragma once

#include "backend/cpu/kernels/dot.h"
#include "backend/cpu/kernels/matmul.h"

namespace reasoning_core::cpu {
namespace {

// The totals of this many rows fit the first-level cache beside a group of their inputs.
constexpr int kRowsAtOnce = 64;
// Up to this many rows go through a group's steps together, so that no step has to wait for the
// one before.
constexpr int kInterleavedRows = kHasDotProduct ? 4 : 2;
// With no more rows than this in all, weights are used as they are unpacked, and not held.
constexpr int kFewRows = kHasDotProduct || kLanes > 4 ? 4 : 1;
constexpr std::size_t kIntegerPrefetchBytes = 1024;

// FP4's values are multiples of a half. Its levels here are twice those values, plus this zero.
constexpr int kFp4Zero = 12;
constexpr std::uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

struct GroupScale {
  Floats scale, zero;
};

// An IntegerPanel reads one of kQuantisedFormats, in the layout that PackedMatrix describes.
template <int kIndex>
struct IntegerPanel {
  static constexpr Codes kCodes = kQuantisedFormats[kIndex].codes;
  static constexpr Scales kScales = kQuantisedFormats[kIndex].scales;
  static constexpr int kBits = code_bits(kCodes);
  static constexpr int kInputs = kScales == Scales::kFp8 ? kScaleGroup / 2 : kScaleGroup;
  static constexpr int kSteps = kInputs / 4;
  static constexpr std::size_t kVectorBytes = kLanes * kInputs * kBits / 8;
  static constexpr std::size_t kScaleBytes = 2 * kLanes * scale_bytes(kScales);
  static constexpr bool kStoresZeros = stores_zeros(kScales);
  static constexpr int kZero = kStoresZeros            ? 0
                               : kCodes == Codes::kFp4 ? kFp4Zero
                                                       : usual_zero(kCodes);
  static constexpr float kLevelUnit = kCodes == Codes::kFp4 ? 0.5F : 1;
  static constexpr float kZeroUnit = kScales == Scales::kPacked ? packed_zero_step(kCodes) : 1;
  using Sum = GroupSum<kCodes == Codes::kFp4 ? 32 : 1 << kBits>;

  RC_INLINE static Words read_step(const std::byte* codes, int step) {
    const auto word = [&](int i)
                          RC_INLINE_LAMBDA { return load<Words>(codes + i * sizeof(Words)); };
    if constexpr (kBits == 8) return word(step);
    Words levels = (word(step / 2) >> (step % 2 * 4)) & 0x0f0f0f0fU;
    if constexpr (kBits == 5 || kBits == 6) {
      const int bit = step * (kBits - 4);
      const Words high = word(4 + bit / 8);
      const Words moved = bit % 8 < 4 ? high << (4 - bit % 8) : high >> (bit % 8 - 4);
      levels |= moved & (kBits == 5 ? 0x10101010U : 0x30303030U);
    }
    return kCodes == Codes::kFp4 ? look_up(kFp4Levels, levels) : levels;
  }

  RC_INLINE static GroupScale read_scale(const std::byte* scales, int vector) {
    if constexpr (kScales == Scales::kFp8) return {load_fp8(scales + vector * kLanes), Floats{}};
    const auto halves = load<Halves>(scales + vector * sizeof(Halves));
    if constexpr (kScales == Scales::kPacked) {
      constexpr std::uint16_t kMask = kPackedZeroMask;
      return {widen((halves & ~(kMask - Halves{})) >> kPackedScaleShift),
              to_floats(halves & kMask)};
    } else if constexpr (kScales == Scales::kF16AndZero) {
      const std::byte* zeros = scales + 2 * sizeof(Halves) + vector * kLanes;
      return {widen(halves), to_floats(load_int8_as_int16(zeros) & 0xff)};
    }
    return {widen(halves), Floats{}};
  }
};

// Calls body(IntegerPanel) for the matrix's format.
template <int kIndex = 0, class Body>
RC_INLINE void with_integer_panel(WeightFormat format, const Body& body) {
  if constexpr (kIndex < kQuantisedFormatCount) {
    using Panel = IntegerPanel<kIndex>;
    if constexpr (Panel::kCodes != Codes::kFp8) {
      if (format.codes == Panel::kCodes && format.scales == Panel::kScales) body(Panel{});
    }
    with_integer_panel<kIndex + 1>(format, body);
  }
}

// Returns the scale that makes the largest pair 127, so that rounding leaves it within
// kLargestPair. It has 11 bits, which makes its products with a group's sums exact. If an
// activation is not finite, the scale is NaN.
template <int kInputs>
RC_INLINE float input_scale(const float* in) {
  using Longs = std::uint64_t __attribute__((vector_size(kLanes * 4)));
  // Magnitudes order as their bits do, with NaN on top.
  Ints peaks{};
  RC_UNROLL for (int i = 0; i < kInputs; i += kLanes) {
    const auto sizes = bits_as<Longs>(load<Words>(in + i) & 0x7fffffffU);
    const auto pairs =
        bits_as<Ints>(bits_as<Floats>(sizes) + bits_as<Floats>(sizes << 32 | sizes >> 32));
    peaks = pairs > peaks ? pairs : peaks;
  }
  std::int32_t peak = 0;
  for (int lane = 0; lane < kLanes; lane += 2) peak = max(peak, peaks[lane]);
  if (peak >= 0x7f800000) return __builtin_nanf("");
  const float scale = bits_as<float>(peak) * (1.0F / (kLargestPair - 1)) + 1e-30F;
  return bits_as<float>((bits_as<std::uint32_t>(scale) + 0x2000U) & ~0x1fffU);
}

template <class Panel>
RC_INLINE void round_group(const float* in, InputGroup& group) {
  group.scale = input_scale<Panel::kInputs>(in);
  const float inverse = 1 / group.scale;
  Words totals{};
  RC_UNROLL for (int i = 0; i < Panel::kInputs; i += kLanes) {
    const auto rounded = bits_as<Words>(load(in + i) * inverse + kToWhole);
    store(group.codes + i, low_bytes(rounded));
    totals += rounded;
  }
  std::uint32_t low_bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) low_bits += totals[lane];
  const auto total = static_cast<std::int16_t>(low_bits);
  group.offset = static_cast<float>(-total) * group.scale * Panel::kZeroUnit;
  Panel::Sum::prepare(group, total, Panel::kZero);
}

template <class Panel>
void round_groups(const Matmul& product, int first, int end) {
  const PackedMatrix& matrix = product.matrix;
  for (int row = 0; row < product.rows; ++row) {
    const float* in = product.in + row * product.in_stride;
    for (int group = first; group < end; ++group) {
      const int start = group * Panel::kInputs;
      const float* from = in + start;
      float own[Panel::kInputs];
      if (matrix.order || start + Panel::kInputs > matrix.inputs) {
        for (int i = start; i < start + Panel::kInputs; ++i) {
          own[i - start] = i < matrix.inputs ? in[matrix.order ? matrix.order[i] : i] : 0;
        }
        from = own;
      }
      InputGroup* rounded = product.rounded + group * product.rounded_stride + row * matrix.passes;
      round_group<Panel>(from, rounded[0]);
      if (matrix.passes == 1) continue;
      RC_UNROLL for (int i = 0; i < Panel::kInputs; i += kLanes)
          store(own + i, load(from + i) - load_int8(rounded[0].codes + i) * rounded[0].scale);
      round_group<Panel>(own, rounded[1]);
    }
  }
}

void round_inputs(const Matmul& product, int first, int end) {
  with_integer_panel(product.matrix.format, [&]<class Panel>(Panel /*panel*/) {
    round_groups<Panel>(product, first, end);
  });
}

// A row has totals for the two vectors of each of a block's two panels.
constexpr int kBlockVectors = 4;

// Adds one group of one panel to the totals of kRows rows. weights(vector, step) gives the levels.
template <class Panel, int kRows, class Weights>
RC_INLINE void add_group(const Weights& weights, const GroupScale (&scales)[2],
                         const InputGroup* inputs, Floats* totals) {
  typename Panel::Sum sums[kRows][2];
  RC_UNROLL for (int r = 0; r < kRows; ++r) {
    RC_UNROLL for (auto& sum : sums[r]) sum.start(inputs[r]);
  }
  RC_UNROLL for (int step = 0; step < Panel::kSteps; ++step) {
    const Words levels[] = {weights(0, step), weights(1, step)};
    RC_UNROLL for (int r = 0; r < kRows; ++r) {
      const Words four = load<std::uint32_t>(inputs[r].codes + 4 * step) - Words{};
      RC_UNROLL for (int v = 0; v < 2; ++v) sums[r][v].add(step, levels[v], four);
    }
  }
  RC_UNROLL for (int r = 0; r < kRows; ++r) {
    RC_UNROLL for (int v = 0; v < 2; ++v) {
      Floats sum = sums[r][v].template scaled<Panel::kZero>(inputs[r]);
      if (Panel::kStoresZeros) sum = fma(scales[v].zero, splat(inputs[r].offset), sum);
      Floats& total = totals[r * kBlockVectors + v];
      total = fma(sum, scales[v].scale, total);
    }
  }
}

// Does the same for `rows` rows. That number is kRows, unless kRows is 0.
template <class Panel, int kRows>
RC_INLINE void add_group_to_rows(const std::byte* scale_bytes, const std::byte* codes,
                                 const InputGroup* inputs, int rows, Floats* totals) {
  RC_UNROLL for (std::size_t at = 0; at < 2 * Panel::kVectorBytes + Panel::kScaleBytes;
                 at += kCacheLine) {
    prefetch_beyond(codes, kIntegerPrefetchBytes + at);
  }
  const GroupScale scales[] = {Panel::read_scale(scale_bytes, 0),
                               Panel::read_scale(scale_bytes, 1)};
  const auto unpack = [&](int vector, int step) RC_INLINE_LAMBDA {
    return Panel::read_step(codes + vector * Panel::kVectorBytes, step);
  };
  if constexpr (kRows > 0) {
    add_group<Panel, kRows>(unpack, scales, reloaded(inputs), totals);
    return;
  }
  Words unpacked[2][Panel::kSteps];
  RC_UNROLL for (int i = 0; i < 2 * Panel::kSteps; ++i) unpacked[i % 2][i / 2] =
      unpack(i % 2, i / 2);
  const auto held = [&](int vector, int step) RC_INLINE_LAMBDA { return unpacked[vector][step]; };
  int row = 0;
  for (; row + kInterleavedRows <= rows; row += kInterleavedRows)
    add_group<Panel, kInterleavedRows>(held, scales, inputs + row, totals + row * kBlockVectors);
  for (; row < rows; ++row)
    add_group<Panel, 1>(held, scales, inputs + row, totals + row * kBlockVectors);
}

// `first_row` and `count` are in rows of Matmul::rounded, which has `passes` of them for each row
// of the product.
template <class Panel, int kRows>
[[gnu::noinline]] void multiply_integer_rows(const Matmul& product, int block, int first_row,
                                             int count) {
  const int rows = kRows > 0 ? kRows : count;
  const PackedMatrix& matrix = product.matrix;
  Floats totals[(kRows > 0 ? kRows : kRowsAtOnce) * kBlockVectors];
  for (int i = 0; i < rows * kBlockVectors; ++i) totals[i] = Floats{};
  // The factors and the outputs are needed only at the end, where a miss would hold up the next
  // block.
  RC_UNROLL for (int panel = block; panel < 2 * matrix.blocks; panel += matrix.blocks) {
    __builtin_prefetch(matrix.factors + panel * 2 * kLanes);
    if (kRows > 0) __builtin_prefetch(outputs_of(product, 0, panel), 1);
  }
  const std::size_t to_second = matrix.blocks * matrix.panel_bytes;
  const std::ptrdiff_t stride = product.rounded_stride;
  const std::byte* at = matrix.data + block * matrix.panel_bytes;
  const InputGroup* inputs = product.rounded + first_row;
  const std::byte* scales = nullptr;
  for (int input = 0, next_scale = 0; input < matrix.inputs; input += Panel::kInputs) {
    if (input == next_scale) {
      scales = at;
      at += Panel::kScaleBytes;
      next_scale += matrix.scale_inputs;
    }
    RC_UNROLL for (int p = 0; p < 2; ++p) {
      add_group_to_rows<Panel, kRows>(scales + p * to_second, at + p * to_second, inputs, rows,
                                      totals + 2 * p);
    }
    at += 2 * Panel::kVectorBytes;
    inputs += stride;
  }
  for (int row = 0; row < rows; row += matrix.passes) {
    Floats* own = totals + row * kBlockVectors;
    RC_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      if (kRows % 2 == 0 && matrix.passes == 2) own[v] += own[kBlockVectors + v];
      own[v] *= Panel::kLevelUnit;
    }
    RC_UNROLL for (int p = 0; p < 2; ++p) {
      const int panel = p * matrix.blocks + block;
      write_outputs(product, (first_row + row) >> (matrix.passes - 1), panel,
                    apply_factors(matrix, panel, {own[2 * p], own[2 * p + 1]}));
    }
  }
}

void multiply_integer_block(const Matmul& product, int block) {
  const int rows = product.rows * product.matrix.passes;
  with_integer_panel(product.matrix.format, [&]<class Panel>(Panel /*panel*/) {
    if (rows <= kFewRows) {
      with_constant<kFewRows>(rows, [&](auto few) {
        multiply_integer_rows<Panel, few.value>(product, block, 0, few.value);
      });
      return;
    }
    for (int first = 0; first < rows; first += kRowsAtOnce) {
      multiply_integer_rows<Panel, 0>(product, block, first, min(kRowsAtOnce, rows - first));
    }
  });
}

}  // namespace
}  // namespace reasoning_core::cpu
