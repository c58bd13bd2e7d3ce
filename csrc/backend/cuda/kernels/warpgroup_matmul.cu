// Products on Hopper. Each output is the same chain as in matmul.cu, so a step may mix the two.
//
// A block stays on its multiprocessor and takes tile after tile. Two warps, the producers, have the
// tensor memory accelerator fill a ring of stages, one with weights and one with inputs. Each of
// the other warps widens one panel of weights in its registers, and its warpgroup multiplies those
// by the rows in shared memory.
#include "backend/cuda/kernels/product_output.h"
#include "backend/cuda/kernels/warpgroup.h"
#include "backend/cuda/kernels/weights.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kProducers = 2;
constexpr int kMostStages = 16;
// A block takes over half of a multiprocessor's shared memory. Otherwise blocks that start early
// would crowd onto the first multiprocessors that have room, and leave the others idle.
constexpr int kLeastRing = 116 << 10;
constexpr int kLargestRing = 224 << 10;

// A stage holds kBoxes boxes of the rows' inputs, and then [panel][group] of weights.
template <int kTileOutputs, int kTileRowCount>
struct Shape {
  static constexpr int kOutputs = kTileOutputs;
  static constexpr int kRows = kTileRowCount;
  static constexpr int kPanels = kOutputs / kPanelOutputs;
  static constexpr int kBoxes = kRows <= 64 ? 2 : 1;
  static constexpr int kGroups = kBoxes * kBoxInputs / kGroupInputs;
  static constexpr int kBoxBytes = kRows * kBoxInputs * sizeof(Half);
  static constexpr int kInputBytes = kBoxes * kBoxBytes;
  // The widest sums fit only if a whole warpgroup produces, and gives up its registers.
  static constexpr bool kMovesRegisters = kRows == 256;
  static constexpr int kThreads =
      (kPanels + (kMovesRegisters ? kWarpgroupWarps : kProducers)) * kWarpLanes;

  static constexpr int row_tiles(const Matmul& product) { return ceil_div(product.rows, +kRows); }
  static constexpr int tiles(const Matmul& product) {
    return row_tiles(product) * (product.matrix.panels / kPanels);
  }
};

struct Job {
  TensorMap inputs;
  Matmul product;
  int blocks, stages, stage_bytes, panel_share;
};

// Neighbouring blocks share their weights, which then come from memory once.
template <class S>
struct Tile {
  RC_DEVICE Tile(const Matmul& product, int index)
      : first_row(index % S::row_tiles(product) * S::kRows),
        first_panel(index / S::row_tiles(product) * S::kPanels),
        steps(product.matrix.groups() / S::kGroups) {}

  int first_row, first_panel, steps;
};

// Has one lane call copy(tile, step, ring) for each stage that this block needs, once it is free.
template <class S, class Copy>
RC_DEVICE void fill_stages(const Job& job, const Copy& copy) {
  Ring ring(job.stages, job.stage_bytes);
  for (int index = block_index(); index < S::tiles(job.product); index += job.blocks) {
    const Tile<S> tile(job.product, index);
    for (int step = 0; step < tile.steps; ++step, ring.advance()) {
      ring.wait_until_emptied();
      if (is_elected()) copy(tile, step, ring);
    }
  }
}

// No kernel writes weights, so the first of them can come while the previous kernel still runs.
template <class S>
RC_DEVICE void produce_weights(const Job& job) {
  fill_stages<S>(job, [&](const Tile<S>& tile, int step, const Ring& ring) {
    arrive_and_expect(ring.filled(), S::kPanels * job.panel_share);
    const std::ptrdiff_t panel_bytes = tile.steps * job.panel_share;
    const std::byte* from =
        job.product.matrix.data + tile.first_panel * panel_bytes + step * job.panel_share;
    RC_UNROLL for (int panel = 0; panel < S::kPanels; ++panel, from += panel_bytes) {
      copy_bulk(ring.stage() + S::kInputBytes + panel * job.panel_share, from, job.panel_share,
                ring.filled());
    }
  });
}

template <class S>
RC_DEVICE void produce_inputs(const Job& job) {
  wait_for_earlier_kernels();
  fill_stages<S>(job, [&](const Tile<S>& tile, int step, const Ring& ring) {
    arrive_and_expect(ring.filled(), S::kInputBytes);
    RC_UNROLL for (int box = 0; box < S::kBoxes; ++box) {
      copy_box(ring.stage() + box * S::kBoxBytes, job.inputs, tile.first_row,
               (step * S::kBoxes + box) * kBoxInputs, ring.filled());
    }
  });
}

template <class S>
using Sums = float[S::kRows / kTileRows][4];
template <class S>
using Weights = Word[S::kGroups][2][4];

// Widens this warp's panel of the ring's stage, once that has arrived.
template <class S, OperandType kType, bool kQuantised>
RC_DEVICE void widen_stage(const Job& job, const Ring& ring, Weights<S>& weights) {
  ring.wait_until_filled();
  load_groups(kQuantised ? job.product.matrix.format : kF16Format, kType,
              ring.stage() + S::kInputBytes + warp_index() * job.panel_share, weights);
}

// Multiplies the ring's stage, moves on to the next, and calls meanwhile() before it waits.
template <class S, OperandType kType, class Meanwhile>
RC_DEVICE void multiply_stage(Ring& ring, const Weights<S>& weights, Sums<S>& sums,
                              const Meanwhile& meanwhile) {
  const std::uint64_t inputs = describe_tile<8>(ring.stage());
  Barrier* emptied = ring.emptied();
  begin_products();
  RC_UNROLL for (int i = 0; i < 2 * S::kGroups; ++i) {
    const int input = i * 16;
    const int offset = input / kBoxInputs * S::kBoxBytes + input % kBoxInputs * int{sizeof(Half)};
    warpgroup_mma<kType, false>(sums, weights[i / 2][i % 2], moved_by(inputs, offset));
  }
  commit_products();
  ring.advance();
  meanwhile();
  finish_products(sums);
  if (lane_index() == 0) arrive(emptied);
}

// A warp may be alone in its quarter of the multiprocessor, with nothing to hide its waits. So it
// widens one stage while it multiplies another. No product is left running from one turn to the
// next, or the compiler would give each copy of this loop registers of its own.
template <class S, OperandType kType, bool kQuantised>
RC_DEVICE void multiply_tile(const Job& job, int steps, Ring& ring, Sums<S>& sums) {
  Weights<S> even;
  Weights<S> odd = {};
  widen_stage<S, kType, kQuantised>(job, ring, even);
  pin_sums(sums);
  RC_DO_NOT_UNROLL for (int left = steps;; left -= 2) {
    multiply_stage<S, kType>(ring, even, sums, [&]() RC_INLINE {
      if (left > 1) widen_stage<S, kType, kQuantised>(job, ring, odd);
    });
    if (left == 1) return;
    multiply_stage<S, kType>(ring, odd, sums, [&]() RC_INLINE {
      if (left > 2) widen_stage<S, kType, kQuantised>(job, ring, even);
    });
    if (left == 2) return;
  }
}

template <class S>
RC_DEVICE void consume(const Job& job) {
  wait_for_earlier_kernels();
  const Matmul& product = job.product;
  Ring ring(job.stages, job.stage_bytes);
  for (int index = block_index(); index < S::tiles(product); index += job.blocks) {
    const Tile<S> tile(product, index);
    Sums<S> sums = {};
    with_operand_type(product.in.type, [&]<OperandType kType>() RC_INLINE {
      if (product.matrix.format.scales == Scales::kNone) {
        multiply_tile<S, kType, false>(job, tile.steps, ring, sums);
      } else {
        multiply_tile<S, kType, true>(job, tile.steps, ring, sums);
      }
    });
    write_panel(product, tile.first_row, tile.first_panel + warp_index(), sums);
  }
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, 1)
    warpgroup_matmul_kernel(const RC_IN_PLACE Job job) {
  let_next_kernel_start();
  Ring(job.stages, job.stage_bytes).start(kProducers, S::kPanels);
  if (uniform(warp_index()) < S::kPanels) {
    if constexpr (S::kMovesRegisters) grow_registers<232>();
    consume<S>(job);
  } else {
    if constexpr (S::kMovesRegisters) shrink_registers<40>();
    if (uniform(warp_index()) == S::kPanels) produce_weights<S>(job);
    if (uniform(warp_index()) == S::kPanels + 1) produce_inputs<S>(job);
  }
}

template <class S>
Launch launch_shape(const Matmul& product, const TensorMap& inputs, int multiprocessors) {
  // Arguments are compared as bytes, and the map's alignment leaves padding.
  Job job;
  std::memset(static_cast<void*>(&job), 0, sizeof job);
  job.inputs = inputs;
  job.product = product;
  job.blocks = std::min(S::tiles(product), multiprocessors);
  job.panel_share = S::kGroups * product.group_bytes;
  job.stage_bytes = round_up(S::kInputBytes + S::kPanels * job.panel_share, kBlockBytes);
  job.stages =
      std::min(kMostStages,
               (S::kRows <= 16 ? kLeastRing + job.stage_bytes : kLargestRing) / job.stage_bytes);
  return {handle_of(warpgroup_matmul_kernel<S>), job.blocks, S::kThreads,
          std::max(kLeastRing, Ring::shared_bytes(job.stages, job.stage_bytes)), job};
}

}  // namespace

Launch warpgroup_launch_of(const Matmul& product, int tile, const TensorMap& inputs,
                           int multiprocessors) {
  return with_index<kWarpgroupTiles.size()>(tile, [&]<int kIndex> {
    constexpr ProductTile kTile = kWarpgroupTiles[kIndex];
    return launch_shape<Shape<kTile.outputs, kTile.rows>>(product, inputs, multiprocessors);
  });
}

}  // namespace reasoning_core::cuda
