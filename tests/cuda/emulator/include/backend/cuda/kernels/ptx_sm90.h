// When the kernels are compiled for the emulator, this header replaces
// csrc/backend/cuda/kernels/ptx_sm90.h. That header documents each of these functions.
#pragma once

#include "backend/cuda/kernels/ptx.h"
#include "emulator/hopper.h"

namespace reasoning_core::cuda {

using emulator::Barrier;

inline bool is_elected(Site site = Site::current()) {
  any_lane(true, site);
  return thread_index() % emulator::kLanes == 0;
}

inline void start_barrier(Barrier* barrier, int threads) { emulator::start(*barrier, threads); }
inline void arrive(Barrier* barrier) { emulator::arrive(*barrier, 0); }
inline void arrive_and_expect(Barrier* barrier, int bytes) { emulator::arrive(*barrier, bytes); }
inline void arrive_after_copies(Barrier* barrier) { emulator::arrive_after_copies(*barrier); }
inline void wait_for_phase(Barrier* barrier, int parity, Site site = Site::current()) {
  while (!any_lane(emulator::has_ended(*barrier, parity), site)) emulator::let_others_run(site);
}

inline void copy_bulk(void* to, const void* from, int bytes, Barrier* barrier) {
  emulator::copy_bulk(to, from, bytes, *barrier);
}
inline void copy_box(void* to, const TensorMap& map, int row, int column, Barrier* barrier) {
  emulator::copy_box(to, std::bit_cast<emulator::BoxMap>(map), row, column, *barrier);
}

inline void publish_shared_memory() {}
template <int kRegisters>
void shrink_registers() {}
template <int kRegisters>
void grow_registers() {}
inline void begin_products() {}
template <int kTiles>
void pin_sums(float (& /*sums*/)[kTiles][4]) {}

inline void commit_products() { emulator::commit_products(); }

template <int kPending>
void wait_for_products(Site site = Site::current()) {
  int pending = kPending;
  emulator::run_in_warp(emulator::finish_products, &pending, site);
}

template <OperandType kType, bool kTransposed, int kTiles>
void warpgroup_mma(float (&sums)[kTiles][4], const Word (&a)[4], std::uint64_t b) {
  emulator::start_product({sums[0], a, b, kTiles, kType == OperandType::kBf16, kTransposed});
}

}  // namespace reasoning_core::cuda
