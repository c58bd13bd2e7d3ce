// The exact integer sum of one group's products, for a vector of outputs, on each instruction set.
//
// A "step" multiplies four unsigned weights in each 32-bit lane by the same four signed inputs.
// Inputs are rounded so that the magnitudes of each pair add up to at most 128. A pair's products
// then fit 16 bits, and so AVX2's multiply-add, which would saturate, is exact too.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/simd.h"

namespace reasoning_core::cpu {
namespace {

using Shorts = std::int16_t __attribute__((vector_size(kLanes * 4)));
using Octets = std::uint8_t __attribute__((vector_size(kLanes * 4)));

constexpr int kLargestPair = 128;

// multiply_pairs() gives the sum of two products in each 16 bits, add_pairs() adds two of those
// sums into 32 bits, and look_up() replaces each byte below 16 with an entry of a table.
#if defined(RC_ISA_AVX512)

RC_INLINE Shorts multiply_pairs(Words weights, Words inputs) {
  return bits_as<Shorts>(_mm512_maddubs_epi16(bits_as<__m512i>(weights), bits_as<__m512i>(inputs)));
}
RC_INLINE Ints add_pairs(Shorts sums) {
  return bits_as<Ints>(_mm512_madd_epi16(bits_as<__m512i>(sums), _mm512_set1_epi16(1)));
}
RC_INLINE Words look_up(const std::uint8_t (&table)[16], Words bytes) {
  const __m512i repeated = _mm512_maskz_broadcast_i32x4(kAllLanes, load<__m128i>(table));
  return bits_as<Words>(_mm512_shuffle_epi8(repeated, bits_as<__m512i>(bytes)));
}

#elif defined(RC_ISA_AVX2)

RC_INLINE Shorts multiply_pairs(Words weights, Words inputs) {
  return bits_as<Shorts>(_mm256_maddubs_epi16(bits_as<__m256i>(weights), bits_as<__m256i>(inputs)));
}
RC_INLINE Ints add_pairs(Shorts sums) {
  return bits_as<Ints>(_mm256_madd_epi16(bits_as<__m256i>(sums), _mm256_set1_epi16(1)));
}
RC_INLINE Words look_up(const std::uint8_t (&table)[16], Words bytes) {
  const __m256i repeated = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return bits_as<Words>(_mm256_shuffle_epi8(repeated, bits_as<__m256i>(bytes)));
}

#else

RC_INLINE Shorts multiply_pairs(Words weights, Words inputs) {
  const auto even_inputs = bits_as<Shorts>((inputs & 0x00ff00ffU) << 8) >> 8;
  const auto odd_inputs = bits_as<Shorts>(inputs) >> 8;
  return bits_as<Shorts>(weights & 0x00ff00ffU) * even_inputs +
         bits_as<Shorts>((weights >> 8) & 0x00ff00ffU) * odd_inputs;
}
RC_INLINE Ints add_pairs(Shorts sums) {
  return (bits_as<Ints>(bits_as<Words>(sums) << 16) >> 16) + (bits_as<Ints>(sums) >> 16);
}
#if defined(RC_ISA_NEON)
RC_INLINE Words look_up(const std::uint8_t (&table)[16], Words bytes) {
  return bits_as<Words>(vqtbl1q_u8(vld1q_u8(table), bits_as<uint8x16_t>(bytes)));
}
#else
[[gnu::noinline]] Words look_up(const std::uint8_t (&table)[16], Words bytes) {
  auto entries = bits_as<Octets>(bytes);
  for (int i = 0; i < 4 * kLanes; ++i) entries[i] = table[entries[i]];
  return bits_as<Words>(entries);
}
#endif

#endif

#if defined(RC_ISA_AVX512VNNI) || defined(RC_ISA_AVXVNNI) || defined(RC_ISA_NEONDOT) || \
    defined(RC_ISA_WIDE)

constexpr bool kHasDotProduct = true;
// A sum that starts from these bits is a float, 0x1.8p23 plus the sum, and needs no conversion.
constexpr std::int32_t kFloatBits = 0x4b400000;
constexpr float kFloatBias = 0x1.8p23F;

// Arm multiplies only signed bytes, so there this is subtracted from each weight of 8 bits.
#if defined(RC_ISA_NEONDOT)
constexpr int kByteBias = 128;
#else
constexpr int kByteBias = 0;
#endif

#if defined(RC_ISA_WIDE)
// The tests' stand-in for AVX-512 takes minutes to compile if this is inlined.
[[gnu::noinline]] Ints add_dot_products(Ints sums, Words weights, Words inputs) {
  return sums + add_pairs(multiply_pairs(weights, inputs));
}
#endif

// A GroupSum adds up a group's steps, for levels below kLevels.
template <int kLevels>
class GroupSum {
 public:
  // Completes a group whose codes add up to `total`, for weights from which `zero` is subtracted.
  RC_INLINE static void prepare(InputGroup& inputs, int total, int zero) {
    inputs.start = kFloatBits + (kBias - zero) * total;
    inputs.unbias = -kFloatBias * inputs.scale;
  }

  RC_INLINE void start(const InputGroup& inputs) { sum_ = inputs.start - Ints{}; }

  RC_INLINE void add(int /*step*/, Words weights, Words inputs) {
#if defined(RC_ISA_AVX512VNNI)
    sum_ = bits_as<Ints>(_mm512_dpbusd_epi32(bits_as<__m512i>(sum_), bits_as<__m512i>(weights),
                                             bits_as<__m512i>(inputs)));
#elif defined(RC_ISA_AVXVNNI)
    sum_ = bits_as<Ints>(_mm256_dpbusd_avx_epi32(bits_as<__m256i>(sum_), bits_as<__m256i>(weights),
                                                 bits_as<__m256i>(inputs)));
#elif defined(RC_ISA_NEONDOT)
    sum_ = vdotq_s32(sum_, bits_as<int8x16_t>(weights ^ kBias * 0x01010101U),
                     bits_as<int8x16_t>(inputs));
#else
    sum_ = add_dot_products(sum_, weights, inputs);
#endif
  }

  // Returns the sum, less the zero that prepare() was given, times the inputs' scale.
  template <int kZero>
  RC_INLINE Floats scaled(const InputGroup& inputs) const {
#if defined(RC_ISA_WIDE)
    return (bits_as<Floats>(sum_) + inputs.unbias / inputs.scale) * inputs.scale;
#else
    return fma(bits_as<Floats>(sum_), splat(inputs.scale), splat(inputs.unbias));
#endif
  }

 private:
  static constexpr int kBias = kLevels > 128 ? kByteBias : 0;
  Ints sum_;
};

#else

constexpr bool kHasDotProduct = false;

// This has the interface of the GroupSum above. It stays in 16 bits for as many steps as fit.
template <int kLevels>
class GroupSum {
 public:
  RC_INLINE static void prepare(InputGroup& inputs, int total, int zero) {
    inputs.unbias = static_cast<float>(-zero * total) * inputs.scale;
  }

  RC_INLINE void start(const InputGroup& /*inputs*/) { sum_ = Ints{}; }

  RC_INLINE void add(int step, Words weights, Words inputs) {
    const Shorts products = multiply_pairs(weights, inputs);
    if (step % kNarrowSteps != 0) {
      narrow_ += products;
    } else {
      if (step > 0) sum_ += add_pairs(narrow_);
      narrow_ = products;
    }
    settle(narrow_);
    if (step >= 2 * kNarrowSteps) settle(sum_);
  }

  template <int kZero>
  RC_INLINE Floats scaled(const InputGroup& inputs) const {
    const Floats sum = __builtin_convertvector(sum_ + add_pairs(narrow_), Floats);
    return kZero == 0 ? sum * inputs.scale : fma(sum, splat(inputs.scale), splat(inputs.unbias));
  }

 private:
  static constexpr int kNarrowSteps = 32768 / (kLevels * kLargestPair);
  Shorts narrow_;
  Ints sum_;
};

#endif

}  // namespace
}  // namespace reasoning_core::cpu
