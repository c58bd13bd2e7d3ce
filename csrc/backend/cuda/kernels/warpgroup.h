// What the kernels that use Hopper's warpgroup products share.
#pragma once

#include "backend/cuda/kernels/common.h"
#include "backend/cuda/kernels/ptx_sm90.h"

namespace reasoning_core::cuda {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupLanes = kWarpgroupWarps * kWarpLanes;

// A Ring is one warp's cursor in a circular queue of stages, which lies at the start of shared
// memory. Producers fill a stage and consumers empty it, and each side tells the other through one
// of the stage's two barriers.
class Ring {
 public:
  static constexpr int shared_bytes(int stages, int stage_bytes) {
    return stages * (stage_bytes + 2 * int{sizeof(Barrier)});
  }

  RC_DEVICE Ring(int stages, int stage_bytes) : stages_(stages), stage_bytes_(stage_bytes) {}

  // The whole block calls this first, with the numbers of threads that arrive from each side.
  RC_DEVICE void start(int producers, int consumers) const {
    if (thread_index() < stages_) {
      start_barrier(filled() + 2 * thread_index(), producers);
      start_barrier(emptied() + 2 * thread_index(), consumers);
      publish_shared_memory();
    }
    sync_block();
  }

  RC_DEVICE int index() const { return index_; }
  RC_DEVICE std::byte* stage() const { return shared_memory() + index_ * stage_bytes_; }
  RC_DEVICE Barrier* filled() const {
    return reinterpret_cast<Barrier*>(shared_memory() + stages_ * stage_bytes_) + 2 * index_;
  }
  RC_DEVICE Barrier* emptied() const { return filled() + 1; }
  RC_DEVICE void wait_until_filled() const { wait_for_phase(filled(), lap_); }
  RC_DEVICE void wait_until_emptied() const { wait_for_phase(emptied(), lap_ ^ 1); }
  RC_DEVICE void advance() {
    if (++index_ < stages_) return;
    index_ = 0;
    lap_ ^= 1;
  }

 private:
  int stages_, stage_bytes_;
  int index_ = 0;
  int lap_ = 0;
};

// Describes a tile that lies as swizzled<kChunks>() says, for warpgroup_mma(). The tile must start
// at a multiple of kBlockBytes.
template <int kChunks>
RC_DEVICE std::uint64_t describe_tile(const std::byte* tile) {
  constexpr std::uint64_t kNextColumns = kBlockBytes / kChunkBytes;
  constexpr std::uint64_t kNextRows = kNextColumns * (kChunks / 8);
  constexpr std::uint64_t kSwizzle128 = 1;
  return kSwizzle128 << 62 | kNextRows << 32 | kNextColumns << 16 |
         (shared_address(tile) & 0x3ffff) / kChunkBytes;
}

// Has `start` begin some products into `sums`, and waits for them.
template <int kTiles, class Start>
RC_DEVICE void multiply_and_wait(float (&sums)[kTiles][4], const Start& start) {
  pin_sums(sums);
  begin_products();
  start();
  commit_products();
  wait_for_products<0>();
  pin_sums(sums);
}

// Returns the description of what lies so many bytes further on.
RC_DEVICE std::uint64_t moved_by(std::uint64_t description, int bytes) {
  return description >> 32 << 32 | (static_cast<Word>(description) + bytes / kChunkBytes);
}

}  // namespace reasoning_core::cuda
