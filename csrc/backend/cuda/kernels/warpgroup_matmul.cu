// Products on Hopper. Each output is the same chain as in matmul.cu, so a step may mix the two.
//
// A block stays on its multiprocessor and takes tile after tile. One warp, the producer, has the
// tensor memory accelerator fill a ring of stages. Each of the other warps widens one panel of
// weights in its registers, and its warpgroup multiplies those by the rows in shared memory.
#include "backend/cuda/kernels/product_output.h"
#include "backend/cuda/kernels/warpgroup.h"
#include "backend/cuda/kernels/weights.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kMostStages = 16;
// With few rows a deeper ring gains nothing, and a smaller one lets the next kernel start beside
// it.
constexpr int kSmallRing = 108 << 10;
constexpr int kLargeRing = 224 << 10;

// A stage holds kBoxes boxes of the rows' inputs, and then [panel][group] of weights.
template <int kTileOutputs, int kTileRowCount>
struct Shape {
  static constexpr int kOutputs = kTileOutputs;
  static constexpr int kRows = kTileRowCount;
  static constexpr int kPanels = kOutputs / kPanelOutputs;
  static constexpr int kBoxes = kRows <= 64 ? 2 : 1;
  static constexpr int kGroups = kBoxes * kBoxInputs / kGroupInputs;
  static constexpr int kBoxBytes = kRows * kBoxInputs * sizeof(Half);
  // The widest sums fit only if a whole warpgroup produces, and gives up its registers.
  static constexpr bool kMovesRegisters = kRows == 256;
  static constexpr int kThreads = (kPanels + (kMovesRegisters ? kWarpgroupWarps : 1)) * kWarpLanes;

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

template <class S>
RC_DEVICE void copy_weights(const Job& job, const Tile<S>& tile, int step, const Ring& ring) {
  arrive_and_expect(ring.filled(), S::kBoxes * S::kBoxBytes + S::kPanels * job.panel_share);
  RC_UNROLL for (int panel = 0; panel < S::kPanels; ++panel) {
    const std::ptrdiff_t share = (tile.first_panel + panel) * tile.steps + step;
    copy_bulk(ring.stage() + S::kBoxes * S::kBoxBytes + panel * job.panel_share,
              job.product.matrix.data + share * job.panel_share, job.panel_share, ring.filled());
  }
}

template <class S>
RC_DEVICE void copy_inputs(const Job& job, const Tile<S>& tile, int step, const Ring& ring) {
  RC_UNROLL for (int box = 0; box < S::kBoxes; ++box) {
    copy_box(ring.stage() + box * S::kBoxBytes, job.inputs, tile.first_row,
             (step * S::kBoxes + box) * kBoxInputs, ring.filled());
  }
}

template <class S>
RC_DEVICE void produce(const Job& job) {
  // No kernel writes weights, so the first of them can come while the previous kernel still runs.
  const Tile<S> first(job.product, block_index());
  int early = std::min(job.stages, first.steps);
  Ring ahead(job.stages, job.stage_bytes);
  for (int step = 0; step < early; ++step, ahead.advance()) {
    if (is_elected()) copy_weights(job, first, step, ahead);
  }
  wait_for_earlier_kernels();

  Ring ring(job.stages, job.stage_bytes);
  for (int index = block_index(); index < S::tiles(job.product); index += job.blocks, early = 0) {
    const Tile<S> tile(job.product, index);
    for (int step = 0; step < tile.steps; ++step, ring.advance()) {
      ring.wait_until_emptied();
      if (is_elected()) {
        if (step >= early) copy_weights(job, tile, step, ring);
        copy_inputs(job, tile, step, ring);
      }
    }
  }
}

// Starts the products of one half of a stage, and waits for those of the half before it. So the
// weights of one half are widened while the other is multiplied.
template <class S, OperandType kType, bool kQuantised>
RC_DEVICE void multiply_half(const Job& job, const std::byte* stage, int half,
                             Word (&weights)[S::kGroups / 2][2][4],
                             float (&sums)[S::kRows / kTileRows][4]) {
  const std::byte* own = stage + S::kBoxes * S::kBoxBytes + warp_index() * job.panel_share +
                         half * (job.panel_share / 2);
  load_groups(kQuantised ? job.product.matrix.format : kF16Format, kType, own, weights);
  const std::uint64_t inputs = describe_tile<8>(stage);
  begin_products();
  RC_UNROLL for (int i = 0; i < S::kGroups; ++i) {
    const int input = (half * S::kGroups + i) * 16;
    const int offset = input / kBoxInputs * S::kBoxBytes + input % kBoxInputs * int{sizeof(Half)};
    warpgroup_mma<kType, false>(sums, weights[i / 2][i % 2], moved_by(inputs, offset));
  }
  commit_products();
  wait_for_products<1>();
}

template <class S, OperandType kType, bool kQuantised>
RC_DEVICE void multiply_tile(const Job& job, int steps, Ring& ring,
                             float (&sums)[S::kRows / kTileRows][4]) {
  Word weights[2][S::kGroups / 2][2][4];
  Barrier* previous = ring.emptied();
  pin_sums(sums);
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.wait_until_filled();
    multiply_half<S, kType, kQuantised>(job, ring.stage(), 0, weights[0], sums);
    if (step > 0 && lane_index() == 0) arrive(previous);
    multiply_half<S, kType, kQuantised>(job, ring.stage(), 1, weights[1], sums);
    previous = ring.emptied();
  }
  wait_for_products<0>();
  pin_sums(sums);
  if (lane_index() == 0) arrive(previous);
}

template <class S>
RC_DEVICE void consume(const Job& job) {
  wait_for_earlier_kernels();
  const Matmul& product = job.product;
  Ring ring(job.stages, job.stage_bytes);
  for (int index = block_index(); index < S::tiles(product); index += job.blocks) {
    const Tile<S> tile(product, index);
    float sums[S::kRows / kTileRows][4] = {};
    with_operand_type(product.in.type, [&]<OperandType kType> {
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
  Ring(job.stages, job.stage_bytes).start(1, S::kPanels);
  if (uniform(warp_index()) < S::kPanels) {
    if constexpr (S::kMovesRegisters) grow_registers<232>();
    consume<S>(job);
  } else {
    if constexpr (S::kMovesRegisters) shrink_registers<40>();
    if (uniform(warp_index()) == S::kPanels) produce<S>(job);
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
  job.stage_bytes = round_up(S::kBoxes * S::kBoxBytes + S::kPanels * job.panel_share, kBlockBytes);
  job.stages = std::min(kMostStages, (S::kRows <= 16 ? kSmallRing : kLargeRing) / job.stage_bytes);
  return {handle_of(warpgroup_matmul_kernel<S>), job.blocks, S::kThreads,
          Ring::shared_bytes(job.stages, job.stage_bytes), job};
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
