// The attention kernels share this code for heads that fit one warp's registers.
#pragma once

#include "backend/cuda/kernels/online_softmax.h"

namespace reasoning_core::cuda {

// A NarrowPage has the sizes for one head dimension and KV type. A stage holds one KV head's share
// of a page, in the pool's layout but swizzled.
template <int kPaddedDim, KvFormat kFormat>
struct NarrowPage {
  static constexpr int kDim = kPaddedDim;
  static constexpr bool kInt8 = kFormat == KvFormat::kInt8;
  static constexpr int kRowChunks = position_bytes(kDim, kFormat) / kChunkBytes;
  static constexpr int kPeaksAt = 2 * kPageTokens * kRowChunks * kChunkBytes;
  static constexpr int kStageBytes = head_bytes(kDim, kFormat);
  static constexpr int kSliceTiles = kInt8 ? 8 : 4;
  static constexpr int kSlices = kDim / 8 / kSliceTiles;
};

// kLoaders threads start to copy a page into `stage`. Keys and values from `positions` on have not
// been written yet, and are filled with zeros instead.
template <class F, int kLoaders>
RC_DEVICE void load_page(const std::byte* head, int positions, std::byte* stage) {
  constexpr int kPassRows = kLoaders / F::kRowChunks;
  const int loader = thread_index() % kLoaders;
  const int row = loader / F::kRowChunks;
  std::byte* to = stage + swizzled<F::kRowChunks>(row, loader % F::kRowChunks);
  const std::byte* from = head + loader * kChunkBytes;
  RC_UNROLL for (int first = 0; first < 2 * kPageTokens; first += kPassRows) {
    const int offset = first * F::kRowChunks * kChunkBytes;  // The values follow the keys.
    copy_async(to + offset, from + offset, row % kPageTokens < positions - first % kPageTokens);
  }
  const int peaks = F::kPeaksAt + loader * kChunkBytes;
  if (F::kInt8 && peaks < F::kStageBytes) copy_async(stage + peaks, head + peaks);
}

// Loads this lane's part of its warp's queries, as operands A of mma().
template <class F>
RC_DEVICE void load_queries(const Attend& job, const OnlineSoftmax<F>& softmax,
                            Word (&q)[F::kDim / 16][4]) {
  wait_for_earlier_kernels();
  RC_UNROLL for (int r = 0; r < 2; ++r) {
    const Half* query = job.q + softmax.query_index(job, r) * F::kDim + lane_column();
    RC_UNROLL for (int tile = 0; tile < F::kDim / 8; ++tile) {
      q[tile / 2][tile % 2 * 2 + r] = load<Word>(query + 8 * tile);
    }
  }
}

}  // namespace reasoning_core::cuda
