// The CPU kernels are written with the vector types in this header, and compiled once for each
// instruction set. The types are the compiler's own vector extensions, at the width of that
// instruction set. The functions supply the few operations that the extensions lack.
//
// Everything under kernels/ must have internal linkage and must call no inline function from
// elsewhere. The linker keeps only one copy of such a function, and might keep the AVX-512 copy for
// use on a CPU that cannot run it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numbers>

// These instruction sets add an integer dot product to another, and are otherwise the same.
#if defined(RC_ISA_AVX512VNNI)
#define RC_ISA_AVX512
#elif defined(RC_ISA_AVXVNNI)
#define RC_ISA_AVX2
#elif defined(RC_ISA_NEONDOT)
#define RC_ISA_NEON
#endif

#if defined(RC_ISA_AVX512) || defined(RC_ISA_AVX2)
#include <immintrin.h>
#elif defined(RC_ISA_NEON)
#include <arm_neon.h>
#endif

#define RC_INLINE [[gnu::always_inline]] inline
#define RC_INLINE_LAMBDA __attribute__((always_inline))
// RC_UNROLL marks a loop over a register tile, which must be fully unrolled for its arrays to be
// kept in registers.
#define RC_UNROLL _Pragma("GCC unroll 24")

namespace reasoning_core::cpu {
namespace {

// kLanes is the number of floats in a vector, kRegisters is the number of vector registers, and
// kAccumulators is how many of those a tile may fill with sums.
#if defined(RC_ISA_AVX512) || defined(RC_ISA_WIDE)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr int kAccumulators = 24;
#elif defined(RC_ISA_AVX2)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr int kAccumulators = 12;
#elif defined(RC_ISA_NEON)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
constexpr int kAccumulators = 24;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
constexpr int kAccumulators = 8;
#endif

#if defined(RC_ISA_AVX512)
constexpr const char* kArithmetic = "avx512";
#elif defined(RC_ISA_AVX2)
constexpr const char* kArithmetic = "avx2";
#elif defined(RC_ISA_NEON)
constexpr const char* kArithmetic = "neon";
#else
constexpr const char* kArithmetic = RC_ISA_NAME;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = std::int32_t __attribute__((vector_size(kLanes * 4)));
using Words = std::uint32_t __attribute__((vector_size(kLanes * 4)));
using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(kLanes * 2)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = std::numbers::log2e_v<float>;

template <class To, class From>
RC_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Vector = Floats>
RC_INLINE Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
RC_INLINE void store(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Returns `value` in every lane. Subtracting zero is exact even for -0, so this compiles to a plain
// broadcast.
RC_INLINE Floats splat(float value) { return value - Floats{}; }

RC_INLINE Ints lane_numbers() {
  constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

#if defined(RC_ISA_AVX512)

// The masked intrinsics are used because the plain ones cause a false warning in GCC 12.
constexpr __mmask16 kAllLanes = 0xFFFF;
RC_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
RC_INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(kAllLanes, a, b); }
RC_INLINE bool any(Ints mask) {
  return _mm512_test_epi32_mask(bits_as<__m512i>(mask), bits_as<__m512i>(mask)) != 0;
}
RC_INLINE Floats widen(Halves halves) {
  return _mm512_maskz_cvtph_ps(kAllLanes, bits_as<__m256i>(halves));
}
RC_INLINE Floats load_int8(const void* from) {
  const auto wide = _mm512_maskz_cvtepi8_epi32(kAllLanes, load<__m128i>(from));
  return __builtin_convertvector(bits_as<Ints>(wide), Floats);
}
RC_INLINE Halves load_int8_as_int16(const void* from) {
  return bits_as<Halves>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}
RC_INLINE Floats to_floats(Halves numbers) {
  const auto wide = _mm512_maskz_cvtepu16_epi32(kAllLanes, bits_as<__m256i>(numbers));
  return __builtin_convertvector(bits_as<Ints>(wide), Floats);
}
RC_INLINE Bytes low_bytes(Words words) { return __builtin_convertvector(words, Bytes); }
RC_INLINE Halves narrow(Floats values) {
  return bits_as<Halves>(_mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(RC_ISA_AVX2)

RC_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
RC_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
RC_INLINE bool any(Ints mask) { return _mm256_movemask_ps(bits_as<Floats>(mask)) != 0; }
RC_INLINE Floats widen(Halves halves) { return _mm256_cvtph_ps(bits_as<__m128i>(halves)); }
RC_INLINE Floats load_int8(const void* from) {
  return _mm256_cvtepi32_ps(
      _mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}
RC_INLINE Halves load_int8_as_int16(const void* from) {
  return bits_as<Halves>(_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}
RC_INLINE Floats to_floats(Halves numbers) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(bits_as<__m128i>(numbers)));
}
RC_INLINE Bytes low_bytes(Words words) {
  const auto packed =
      bits_as<Words>(_mm256_shuffle_epi8(bits_as<__m256i>(words), _mm256_set1_epi32(0x0c080400)));
  return bits_as<Bytes>(packed[0] | std::uint64_t{packed[4]} << 32);
}
RC_INLINE Halves narrow(Floats values) {
  return bits_as<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(RC_ISA_NEON)

RC_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
RC_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
RC_INLINE bool any(Ints mask) { return vmaxvq_u32(bits_as<uint32x4_t>(mask)) != 0; }
RC_INLINE Floats widen(Halves halves) { return vcvt_f32_f16(bits_as<float16x4_t>(halves)); }
RC_INLINE Floats load_int8(const void* from) {
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(load<std::int32_t>(from)));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}
RC_INLINE Halves narrow(Floats values) { return bits_as<Halves>(vcvt_f16_f32(values)); }

#else

// This portable version rounds twice. The build turns floating-point contraction off, so it rounds
// in the same way everywhere.
RC_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
RC_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
RC_INLINE bool any(Ints mask) {
  int bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane];
  return bits != 0;
}
// Multiplying by 2^112 changes the exponent's bias from 15 to 127, and also handles subnormals.
// narrow() does the reverse.
RC_INLINE Floats widen(Halves halves) {
  const Words bits = __builtin_convertvector(halves, Words);
  const Floats magnitude = bits_as<Floats>((bits & 0x7fffU) << 13) * 0x1p112F;
  const Words not_finite = bits_as<Words>(magnitude >= 65536.0F) & 0x7f800000U;
  return bits_as<Floats>(bits_as<Words>(magnitude) | not_finite | ((bits & 0x8000U) << 16));
}
RC_INLINE Floats load_int8(const void* from) {
  return __builtin_convertvector(__builtin_convertvector(load<Bytes>(from), Ints), Floats);
}
RC_INLINE Halves narrow(Floats values) {
  const auto bits = bits_as<Words>(values);
  const auto scaled = bits_as<Words>(bits_as<Floats>(bits & 0x7fffffffU) * 0x1p-112F);
  const Words rounded = ((scaled + 0xfffU + ((scaled >> 13) & 1U)) >> 13) & 0x7fffU;
  return __builtin_convertvector(rounded | ((bits >> 16) & 0x8000U), Halves);
}

#endif

#if !defined(RC_ISA_AVX512) && !defined(RC_ISA_AVX2)
RC_INLINE Halves load_int8_as_int16(const void* from) {
  return __builtin_convertvector(load<Bytes>(from), Halves);
}
RC_INLINE Floats to_floats(Halves numbers) {
  return __builtin_convertvector(__builtin_convertvector(numbers, Ints), Floats);
}
RC_INLINE Bytes low_bytes(Words words) { return __builtin_convertvector(words, Bytes); }
#endif

// As in max(), a NaN in the second operand is returned.
RC_INLINE Floats min(Floats a, Floats b) { return -max(-a, -b); }
RC_INLINE constexpr int min(int a, int b) { return a < b ? a : b; }
RC_INLINE constexpr int max(int a, int b) { return a > b ? a : b; }

RC_INLINE float sum_lanes(Floats values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

RC_INLINE float max_lane(Floats values) {
  float peak = values[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = values[lane] > peak ? values[lane] : peak;
  return peak;
}

// Adding this to a small number rounds it to a whole one, and leaves that in the low bits.
constexpr float kToWhole = 0x1.8p23F;

// Returns a mask of the lanes that are within the range of float16. NaN is not.
RC_INLINE Ints fits_half(Floats values) { return max(values, -values) <= splat(65504); }

// Returns 2^x for x up to 127, with a relative error of at most 2e-7. The result is exact at whole
// numbers, and is 0 from -127 down.
RC_INLINE Floats exp2(Floats x) {
  // Adding this constant rounds x to a whole number, and leaves that number plus the exponent's
  // bias in the low bits of the sum.
  constexpr float kRounder = kToWhole + 127;
  x = max(splat(-127), x);
  const Floats shifted = x + kRounder;
  const Floats fraction = x - (shifted - kRounder);
  Floats series = fma(splat(1.32647273e-3F), fraction, splat(9.67151299e-3F));
  series = fma(series, fraction, splat(5.55073358e-2F));
  series = fma(series, fraction, splat(2.40222424e-1F));
  // NOLINTNEXTLINE(modernize-use-std-numbers): This coefficient is fitted, and only near ln 2.
  series = fma(series, fraction, splat(6.93147004e-1F));
  series = fma(series, fraction, splat(1));
  return series * bits_as<Floats>(bits_as<Words>(shifted) << 23);
}

// Makes the compiler have this value in a register at this point. It would otherwise reorder a sum
// of integers until it ran out of registers, or copy a tile of sums through the stack.
template <class Vector>
RC_INLINE void settle([[maybe_unused]] Vector& value) {
#if defined(RC_ISA_AVX512) || defined(RC_ISA_AVX2)
  asm volatile("" : "+v"(value));
#endif
}

// Returns the same pointer, in a way that makes the compiler load again what it points to. That is
// cheaper than keeping the values, for which there are no registers.
template <class T>
RC_INLINE T* reloaded(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

constexpr int kCacheLine = 64;

// Prefetches the line that is `bytes` after `at`, which may be past the end of any buffer.
RC_INLINE void prefetch_beyond(const void* at, std::size_t bytes) {
  __builtin_prefetch(bits_as<const void*>(bits_as<std::uintptr_t>(at) + bytes));
}

// A Prefetcher spreads the prefetching of the next data evenly over the iterations of an inner
// loop, so that memory traffic overlaps with arithmetic. Its address is only ever prefetched, so it
// may run past the end of any buffer.
struct Prefetcher {
  std::uintptr_t address;
  std::uintptr_t stride;

  RC_INLINE void step(int iterations = 1) {
    __builtin_prefetch(bits_as<const void*>(address), 0, 2);
    address += iterations * stride;
  }
};

// Returns a Prefetcher that covers `bytes` bytes from `start` in `steps` iterations.
RC_INLINE Prefetcher spread_prefetch(const void* start, std::size_t bytes, std::size_t steps) {
  return {bits_as<std::uintptr_t>(start), (bytes + steps - 1) / steps};
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Turns a run-time `count` into a compile-time constant, by calling body(Constant<count>{}).
// `count` must be at least 1, and a count above kMost is treated as kMost.
template <int kMost, class Body>
RC_INLINE void with_constant(int count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) {
      with_constant<kMost - 1>(count, body);
      return;
    }
  }
  body(Constant<kMost>{});
}

}  // namespace
}  // namespace reasoning_core::cpu
