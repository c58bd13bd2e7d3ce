// This header wraps every CUDA intrinsic and PTX instruction that the kernels use, so that the
// kernels themselves are plain C++. The GPU emulator in tests/ has a header of the same name, so
// the kernels' sources build for both with no #ifdef. The emulator cannot check the function bodies
// here, so keep each of them to one instruction.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>

#include "backend/cuda/layout.h"

#define RC_DEVICE __device__ __forceinline__
#define RC_INLINE __attribute__((always_inline))
#define RC_UNROLL _Pragma("unroll")
// A kernel needs this on its argument to take an address within it, or to index an array of it.
#define RC_IN_PLACE __grid_constant__
#define RC_DO_NOT_UNROLL _Pragma("unroll 1")

namespace reasoning_core::cuda {

// Returns the pointer by which the CUDA runtime identifies a kernel.
template <class Arguments>
const void* handle_of(void (*kernel)(Arguments)) {
  return reinterpret_cast<const void*>(kernel);
}

// The mask tells the compiler that the index is not negative, so that dividing it by a power of two
// becomes a shift.
RC_DEVICE int thread_index() { return static_cast<int>(threadIdx.x & 1023); }
RC_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
RC_DEVICE void sync_block() { __syncthreads(); }
RC_DEVICE int atomic_increment(int* counter) { return atomicAdd(counter, 1); }
// Adds `value` to `*total`. Unlike +=, this does not wait for the old value to be loaded.
RC_DEVICE void add_in_memory(float* total, float value) { atomicAdd(total, value); }

// From Hopper on, a kernel may start once every block of the kernel before it has called the first
// of these. Until it has called the second, it may only read weights and the step's upload.
#if __CUDA_ARCH__ >= 900
RC_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
RC_DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
RC_DEVICE void let_next_kernel_start() {}
RC_DEVICE void wait_for_earlier_kernels() {}
#endif

// Returns the block's dynamic shared memory, whose size is Launch::shared_bytes. The kernels use no
// other shared memory.
RC_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) unsigned char memory[];
  return reinterpret_cast<std::byte*>(memory);
}

template <class T>
RC_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(0xffffffffU, value, lane_mask);
}

RC_DEVICE bool any_lane(bool condition) { return __any_sync(0xffffffffU, condition) != 0; }

// Returns a value that all the lanes share, in such a way that the compiler knows that they do.
RC_DEVICE int uniform(int value) { return __shfl_sync(0xffffffffU, value, 0); }

// Computes sums[16][8] += a[16][16] * b[16][8] on the tensor cores, across a warp. With g = lane /
// 4 and t = lane % 4 * 2, each lane holds these (row, column) elements:
//   a     (g, t..t+1), (g + 8, t..t+1), (g, t+8..t+9), (g + 8, t+8..t+9)
//   b     (t..t+1, g), (t+8..t+9, g)
//   sums  (g, t), (g, t + 1), (g + 8, t), (g + 8, t + 1)
#define RC_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
template <OperandType kType = OperandType::kF16>
RC_DEVICE void mma(float (&sums)[4], const Word (&a)[4], Word b0, Word b1) {
  if constexpr (kType == OperandType::kF16) {
    RC_MMA("f16");
  } else {
    RC_MMA("bf16");
  }
}

RC_DEVICE Word shared_address(const void* pointer) {
  return static_cast<Word>(__cvta_generic_to_shared(pointer));
}

// Loads four tiles of 8 by 8 halves from shared memory, across a warp. Lane l passes the address of
// row l % 8 of tile l / 8. With g and t as for mma(), the lane receives the elements (g, t..t+1) of
// each tile, or (t..t+1, g) if kTransposed is true.
template <bool kTransposed>
RC_DEVICE void load_tiles(Word (&tiles)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// Starts to copy 16 bytes from global to shared memory. If `wanted` is false, it fills the
// destination with zeros instead.
RC_DEVICE void copy_async(void* to, const void* from, bool wanted = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(wanted ? kChunkBytes : 0)
               : "memory");
}

RC_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all the groups of copies that this thread has committed, except the last kPending
// groups.
template <int kPending>
RC_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A Word holds two halves, the first in its low bits.
RC_DEVICE __half2 as_halves(Word word) { return reinterpret_cast<const __half2&>(word); }
RC_DEVICE Word as_word(__half2 halves) { return reinterpret_cast<const Word&>(halves); }
RC_DEVICE Word pack_halves(float low, float high) { return as_word(__floats2half2_rn(low, high)); }
RC_DEVICE float low_half(Word word) { return __low2float(as_halves(word)); }
RC_DEVICE float high_half(Word word) { return __high2float(as_halves(word)); }
RC_DEVICE Word subtract_halves(Word a, Word b) {
  return as_word(__hsub2_rn(as_halves(a), as_halves(b)));
}
RC_DEVICE Word multiply_halves(Word a, Word b) {
  return as_word(__hmul2_rn(as_halves(a), as_halves(b)));
}

RC_DEVICE Word pack_bfloats(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const Word&>(pair);
}

RC_DEVICE Word float_bits(float value) { return __float_as_uint(value); }
RC_DEVICE float float_of_bits(Word bits) { return __uint_as_float(bits); }

// Approximates 2^x. The result is exactly 1 when x is 0, and is 0 when x is below -126.
RC_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

RC_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

RC_DEVICE void sincos_pi(float half_turns, float& sine, float& cosine) {
  sincospif(half_turns, &sine, &cosine);
}

}  // namespace reasoning_core::cuda
