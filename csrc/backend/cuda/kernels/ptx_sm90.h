// This header does for Hopper's own instructions what ptx.h does for those of every GPU. The
// emulator replaces it too.
#pragma once

#include "backend/cuda/kernels/ptx.h"

namespace reasoning_core::cuda {

// Waits for the whole warp, and returns true in one lane, which is always the same.
RC_DEVICE bool is_elected() {
  Word elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected != 0;
}

// A Barrier lies in shared memory. Its phase ends once so many threads have arrived, and all the
// bytes that they announced have been copied.
struct alignas(8) Barrier {
  std::uint64_t state;
};

// The block must call publish_shared_memory() and then synchronise before it uses the barrier.
RC_DEVICE void start_barrier(Barrier* barrier, int threads) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(threads)
               : "memory");
}

RC_DEVICE void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

RC_DEVICE void arrive_and_expect(Barrier* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// This thread arrives once all of its copy_async() so far have been made.
RC_DEVICE void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Waits until the latest phase with this parity has ended. A new barrier behaves as if a phase of
// parity 1 had just ended.
RC_DEVICE void wait_for_phase(Barrier* barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// Starts to copy a multiple of 16 bytes to shared memory, with the tensor memory accelerator.
RC_DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

// The same for one box of a matrix, which arrives swizzled. Rows beyond the matrix become zeros.
RC_DEVICE void copy_box(void* to, const TensorMap& map, int row, int column, Barrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier))
      : "memory");
}

// Lets the accelerator and warpgroup_mma() see the writes to shared memory that this thread sees.
RC_DEVICE void publish_shared_memory() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A warpgroup is four neighbouring warps. One warpgroup gives up registers with the first of these
// functions, so that others can take them with the second.
template <int kRegisters>
RC_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
RC_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A warpgroup calls this after it has written operands or sums, and before it multiplies.
RC_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
RC_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all the groups of products that were committed, except the last kPending groups.
template <int kPending>
RC_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving any use of the sums across a wait or a begin_products().
template <int kTiles>
RC_DEVICE void pin_sums(float (&sums)[kTiles][4]) {
  RC_UNROLL for (int i = 0; i < 4 * kTiles; ++i) {
    asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
  }
}

// PTX names each register of the sums, so each width needs a list of its own.
#define RC_SUMS_8 "%0, %1, %2, %3"
#define RC_SUMS_16 \
  RC_SUMS_8        \
  ", %4, %5, %6, %7"
#define RC_SUMS_32 \
  RC_SUMS_16       \
  ", %8, %9, %10, %11, %12, %13, %14, %15"
#define RC_SUMS_64 \
  RC_SUMS_32       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define RC_SUMS_128                                                                         \
  RC_SUMS_64                                                                                \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define RC_SUMS_256                                                                            \
  RC_SUMS_128                                                                                  \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "    \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, " \
  "%99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, "  \
  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define RC_INPUTS_8 "{%4, %5, %6, %7}, %8"
#define RC_INPUTS_16 "{%8, %9, %10, %11}, %12"
#define RC_INPUTS_32 "{%16, %17, %18, %19}, %20"
#define RC_INPUTS_64 "{%32, %33, %34, %35}, %36"
#define RC_INPUTS_128 "{%64, %65, %66, %67}, %68"
#define RC_INPUTS_256 "{%128, %129, %130, %131}, %132"
#define RC_BIND_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define RC_BIND_16(i) RC_BIND_8(i), RC_BIND_8(i + 1)
#define RC_BIND_32(i) RC_BIND_16(i), RC_BIND_16(i + 2)
#define RC_BIND_64(i) RC_BIND_32(i), RC_BIND_32(i + 4)
#define RC_BIND_128(i) RC_BIND_64(i), RC_BIND_64(i + 8)
#define RC_BIND_256(i) RC_BIND_128(i), RC_BIND_128(i + 16)
#define RC_WGMMA(width, type, transposed)                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type       \
               " {" RC_SUMS_##width "}, " RC_INPUTS_##width ", 1, 1, 1, " transposed ";" \
               : RC_BIND_##width(0)                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define RC_WGMMA_OF_WIDTH(width)               \
  if constexpr (8 * kTiles == width) {         \
    if constexpr (kType == OperandType::kBf16) \
      RC_WGMMA(width, "bf16", "0");            \
    else if constexpr (kTransposed)            \
      RC_WGMMA(width, "f16", "1");             \
    else                                       \
      RC_WGMMA(width, "f16", "0");             \
  }

// Starts what one mma() for each tile would do in each warp of a warpgroup, with the same bits. `b`
// describes operand B in shared memory, whose rows are its columns unless kTransposed is true.
// Nothing may touch the operands or the sums until the product has been waited for.
template <OperandType kType, bool kTransposed, int kTiles>
RC_DEVICE void warpgroup_mma(float (&sums)[kTiles][4], const Word (&a)[4], std::uint64_t b) {
  static_assert(kType == OperandType::kF16 || !kTransposed);
  RC_WGMMA_OF_WIDTH(8)
  RC_WGMMA_OF_WIDTH(16)
  RC_WGMMA_OF_WIDTH(32)
  RC_WGMMA_OF_WIDTH(64)
  RC_WGMMA_OF_WIDTH(128)
  RC_WGMMA_OF_WIDTH(256)
}

}  // namespace reasoning_core::cuda
