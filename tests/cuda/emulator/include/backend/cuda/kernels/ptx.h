// When the kernels are compiled for the emulator, this header replaces
// csrc/backend/cuda/kernels/ptx.h. That header documents each of these functions.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <numbers>

#include "backend/cuda/layout.h"
#include "base/numeric.h"
#include "emulator/instructions.h"

#undef __global__
#undef __launch_bounds__
#undef __shared__
#define __global__
#define __launch_bounds__(...)
// Kernels may not use __shared__, because on the emulator such a variable would silently become
// private to each thread.
#pragma GCC poison __shared__

#define RC_DEVICE inline
#define RC_INLINE
#define RC_UNROLL
#define RC_IN_PLACE
#define RC_DO_NOT_UNROLL

namespace reasoning_core::cuda {

using emulator::Site;

template <class Arguments>
const void* handle_of(void (*kernel)(Arguments)) {
  static std::mutex mutex;
  static std::map<void (*)(Arguments), emulator::Kernel> handles;
  const auto call = [](const emulator::Kernel& self, const void* arguments) {
    Arguments aligned;
    std::memcpy(&aligned, arguments, sizeof aligned);
    reinterpret_cast<void (*)(Arguments)>(self.function)(aligned);
  };
  const std::scoped_lock lock(mutex);
  const emulator::Kernel handle{call, reinterpret_cast<void (*)()>(kernel), sizeof(Arguments)};
  return &handles.emplace(kernel, handle).first->second;
}

inline int thread_index() { return emulator::here.thread; }
inline int block_index() { return emulator::here.block; }
inline void sync_block(Site site = Site::current()) { emulator::wait_for_block(site); }
inline int atomic_increment(int* counter) { return (*counter)++; }
inline void add_in_memory(float* total, float value) { *total += value; }
inline void let_next_kernel_start() {}
inline void wait_for_earlier_kernels() { emulator::wait_for_earlier_kernels(); }
inline std::byte* shared_memory() { return emulator::here.shared.data(); }

template <class T>
T shuffle_xor(T value, int lane_mask, Site site = Site::current()) {
  emulator::ShuffleOperands operands{0, lane_mask};
  std::memcpy(&operands.value, &value, sizeof value);
  emulator::run_in_warp(emulator::shuffle_xor, &operands, site);
  std::memcpy(&value, &operands.value, sizeof value);
  return value;
}

inline bool any_lane(bool condition, Site site = Site::current()) {
  emulator::run_in_warp(emulator::any_lane, &condition, site);
  return condition;
}

inline int uniform(int value) { return value; }
inline Word shared_address(const void* pointer) { return emulator::shared_address(pointer); }

template <OperandType kType = OperandType::kF16>
void mma(float (&sums)[4], const Word (&a)[4], Word b0, Word b1, Site site = Site::current()) {
  emulator::MmaOperands operands{sums, a, {b0, b1}, kType == OperandType::kBf16};
  emulator::run_in_warp(emulator::mma, &operands, site);
}

template <bool kTransposed>
void load_tiles(Word (&tiles)[4], const void* row, Site site = Site::current()) {
  emulator::TileOperands operands{tiles, row, kTransposed};
  emulator::run_in_warp(emulator::load_tiles, &operands, site);
}

inline void copy_async(void* to, const void* from, bool wanted = true) {
  emulator::start_copy(to, wanted ? from : nullptr);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_for_copies() {
  emulator::finish_copies(kPending);
}

inline Word pack_halves(float low, float high) {
  return float_to_f16(low) | Word{float_to_f16(high)} << 16;
}
inline float low_half(Word word) { return f16_to_float(word & 0xffff); }
inline float high_half(Word word) { return f16_to_float(word >> 16); }
inline Word subtract_halves(Word a, Word b) {
  return pack_halves(low_half(a) - low_half(b), high_half(a) - high_half(b));
}
inline Word multiply_halves(Word a, Word b) {
  return pack_halves(low_half(a) * low_half(b), high_half(a) * high_half(b));
}

inline Word pack_bfloats(float low, float high) {
  return float_to_bf16(low) | Word{float_to_bf16(high)} << 16;
}

inline float float_of_bits(Word bits) { return std::bit_cast<float>(bits); }
inline Word float_bits(float value) { return std::bit_cast<Word>(value); }
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

inline void sincos_pi(float half_turns, float& sine, float& cosine) {
  sine = static_cast<float>(std::sin(half_turns * std::numbers::pi));
  cosine = static_cast<float>(std::cos(half_turns * std::numbers::pi));
}

}  // namespace reasoning_core::cuda
