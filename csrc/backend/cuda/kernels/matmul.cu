// Each output is one chain of mma over the inputs, in order, with the weights as operand A. Shapes
// only choose which chains run side by side, so no result depends on the number of rows.
#include "backend/cuda/kernels/product_output.h"
#include "backend/cuda/kernels/weights.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kThreads = 4 * kWarpLanes;

// A block is 2 by 2 warps. Each multiplies kPanels panels by kTiles tiles of rows, and a stage of
// the pipeline holds kGroups groups of inputs.
template <int kIndex>
struct Shape {
  static constexpr int kBlockPanels = kWarpTiles[kIndex].outputs / kPanelOutputs;
  static constexpr int kBlockRows = kWarpTiles[kIndex].rows;
  static constexpr int kPanels = kBlockPanels / 2;
  static constexpr int kTiles = kBlockRows / 2 / kTileRows;
  static constexpr int kGroups = kPanels == 1 ? 4 : 2;
  static constexpr int kRowChunks = kGroups * kGroupInputs * 2 / kChunkBytes;
  static constexpr int kInputBytes = kBlockRows * kRowChunks * kChunkBytes;

  // A stage is the rows' inputs, swizzled, and then [panel][group] of weights. Rounding keeps the
  // next stage's rows at the start of the banks.
  static constexpr int stage_bytes(int bytes_in_group) {
    return round_up(kInputBytes + kBlockPanels * kGroups * bytes_in_group, 128);
  }
  // sm_86 and sm_89 allow a block no more than 99 KiB.
  static constexpr int kStages = std::min(6, (96 << 10) / stage_bytes(group_bytes(kF16Format)));
};

template <class S>
using Sums = float[S::kPanels][S::kTiles][4];

// A loader does this thread's share of bringing in a block's operands, stage after stage.
template <class S>
class Loader {
 public:
  RC_DEVICE Loader(const Matmul& product, int bytes_in_group, int first_row, int first_panel)
      : panel_share_(S::kGroups * bytes_in_group),
        panel_bytes_(product.matrix.groups() * bytes_in_group),
        pass_stride_(kPassRows * product.in.stride),
        rows_left_(product.rows - first_row - row()),
        weights_(product.matrix.data + std::ptrdiff_t{first_panel} * panel_bytes_ +
                 thread_index() * kChunkBytes),
        inputs_(product.in[first_row + row()] + chunk() * kChunkBytes / 2) {}

  RC_DEVICE void load_next(std::byte* stage) {
    std::byte* to = stage + S::kInputBytes + thread_index() * kChunkBytes;
    const std::byte* from = weights_;
    RC_UNROLL for (int panel = 0; panel < S::kBlockPanels; ++panel, from += panel_bytes_) {
      RC_UNROLL for (int at = 0; at < S::kGroups * 2 * kGroupWeights; at += kPassBytes) {
        if (thread_index() * kChunkBytes >= panel_share_ - at) continue;
        copy_async(to + panel * panel_share_ + at, from + at);
      }
    }
    weights_ += panel_share_;
    // Rows past the last are left as they are: each reaches only its own sums, which are dropped.
    to = stage + swizzled<S::kRowChunks>(row(), chunk());
    const Half* input = inputs_;
    RC_UNROLL for (int pass = 0; pass < S::kBlockRows / kPassRows; ++pass, input += pass_stride_) {
      if (pass * kPassRows < rows_left_) copy_async(to + pass * kPassBytes, input);
    }
    inputs_ += S::kGroups * kGroupInputs;
  }

 private:
  // A pass is one chunk from each thread.
  static constexpr int kPassBytes = kThreads * kChunkBytes;
  static constexpr int kPassRows = kThreads / S::kRowChunks;

  RC_DEVICE static int row() { return thread_index() / S::kRowChunks; }
  RC_DEVICE static int chunk() { return thread_index() % S::kRowChunks; }

  // These are a panel's bytes in one stage, and in all.
  int panel_share_, panel_bytes_;
  int pass_stride_;
  int rows_left_;
  const std::byte* weights_;
  const Half* inputs_;
};

// Multiplies kCount groups from `first` on, whose weights are as [group][panel].
template <class S, int kCount>
RC_DEVICE void multiply_groups(OperandType type, const std::byte* rows, int first,
                               const Word (&weights)[kCount * S::kPanels][2][4], Sums<S>& sums) {
  with_operand_type(type, [&]<OperandType kType> {
    RC_UNROLL for (int group = 0; group < kCount; ++group) {
      Word inputs[S::kTiles][4];
      RC_UNROLL for (int tile = 0; tile < S::kTiles; ++tile) {
        load_swizzled<S::kRowChunks>(inputs[tile], rows, tile * kTileRows, first + group);
      }
      RC_UNROLL for (int i = 0; i < 2 * S::kPanels * S::kTiles; ++i) {
        const int step = i / (S::kPanels * S::kTiles);
        const int panel = i / S::kTiles % S::kPanels;
        const int tile = i % S::kTiles;
        mma<kType>(sums[panel][tile], weights[group * S::kPanels + panel][step],
                   inputs[tile][2 * step], inputs[tile][2 * step + 1]);
      }
    }
  });
}

struct Operation {
  WeightFormat format;
  OperandType type;
  int group_bytes;
};

// A warp with one panel widens all of its groups at once, and one with several a group of each.
template <class S>
RC_DEVICE void multiply_stage(const Operation& operation, const std::byte* rows,
                              const std::byte* panels, Sums<S>& sums) {
  constexpr int kCount = S::kPanels == 1 ? S::kGroups : 1;
  RC_UNROLL for (int first = 0; first < S::kGroups; first += kCount) {
    Word weights[kCount * S::kPanels][2][4];
    load_groups<S::kGroups / kCount>(operation.format, operation.type,
                                     panels + first * operation.group_bytes, weights);
    multiply_groups<S, kCount>(operation.type, rows, first, weights, sums);
  }
}

template <class S>
RC_DEVICE void multiply_block(const Matmul& product, int first_row, int first_panel) {
  const int warp_row = warp_index() / 2 * S::kTiles * kTileRows;
  const int warp_panel = warp_index() % 2 * S::kPanels;
  Sums<S> sums = {};
  const auto run = [&](const Operation& operation) RC_INLINE {
    const auto stage_at = [&](int stage) {
      return shared_memory() + stage * S::stage_bytes(operation.group_bytes);
    };
    const int own_weights = S::kInputBytes + warp_panel * S::kGroups * operation.group_bytes;
    Loader<S> loader(product, operation.group_bytes, first_row, first_panel);
    pipeline<S::kStages>(
        product.matrix.groups() / S::kGroups,
        [&](int /*item*/, int stage) { loader.load_next(stage_at(stage)); },
        [&](int /*item*/, int stage) {
          if (first_row + warp_row >= product.rows) return;
          multiply_stage<S>(operation, stage_at(stage) + warp_row * S::kRowChunks * kChunkBytes,
                            stage_at(stage) + own_weights, sums);
        });
  };
  // Plain weights get loops of their own, in which the compiler knows the whole operation.
  constexpr int kPlainBytes = kGroupWeights * sizeof(Half);
  if (product.matrix.format.scales != Scales::kNone) {
    run({product.matrix.format, product.in.type, product.group_bytes});
  } else if (product.in.type == OperandType::kF16) {
    run({{Codes::kF16, Scales::kNone}, OperandType::kF16, kPlainBytes});
  } else {
    run({{Codes::kBf16, Scales::kNone}, OperandType::kBf16, kPlainBytes});
  }

  RC_UNROLL for (int panel = 0; panel < S::kPanels; ++panel) {
    write_panel(product, first_row + warp_row, first_panel + warp_panel + panel, sums[panel]);
  }
}

template <class S>
__global__ void __launch_bounds__(kThreads, 1) matmul_kernel(const Matmul product) {
  follow_earlier_kernels();
  // Neighbouring blocks share their weights, which then come from memory once.
  const int row_blocks = ceil_div(product.rows, int{S::kBlockRows});
  multiply_block<S>(product, block_index() % row_blocks * S::kBlockRows,
                    block_index() / row_blocks * S::kBlockPanels);
}

// Returns the product of one tile of rows, which has none if the tile is left over.
template <class S>
RC_DEVICE Matmul product_of_tile(const SetMatmul& job, int index) {
  Matmul product = job.product;
  const int head_tiles = ceil_div(product.rows, int{S::kBlockRows});
  const int head_row = index % head_tiles * S::kBlockRows;
  const RowTile tile = job.tiles ? job.tiles[index]
                                 : RowTile{index / head_tiles, head_row,
                                           std::min(product.rows - head_row, int{S::kBlockRows})};
  product.in.data = product.in[tile.first_row + (job.tiles ? 0 : tile.matrix * product.rows)];
  if (product.out.data)
    product.out.data = product.out[tile.first_row] + tile.matrix * job.head_step;
  if (product.hidden.data)
    product.hidden.data = product.hidden[tile.first_row] + tile.matrix * job.head_step;
  product.matrix = job.matrices[tile.matrix];
  product.rows = tile.rows;
  return product;
}

// The host does not know how many tiles the routes make, so it launches blocks for the most that
// they could. Those without work leave before they read any weight.
template <class S>
__global__ void __launch_bounds__(kThreads, 1) set_matmul_kernel(const SetMatmul job) {
  follow_earlier_kernels();
  const Matmul product = product_of_tile<S>(job, block_index() % job.tile_count);
  if (product.rows == 0 || product.matrix.format != job.product.matrix.format) return;
  multiply_block<S>(product, 0, block_index() / job.tile_count * S::kBlockPanels);
}

template <class S, class Job>
Launch launch_shape(void (*kernel)(Job), const Job& job, const Matmul& product, int row_tiles) {
  return {handle_of(kernel), row_tiles * (product.matrix.panels / S::kBlockPanels), kThreads,
          S::kStages * S::stage_bytes(product.group_bytes), job};
}

}  // namespace

Launch launch_of(const SetMatmul& job) {
  using Small = Shape<0>;
  using Large = Shape<2>;
  static_assert(Small::kBlockRows == kSmallTileRows && Large::kBlockRows == kLargeTileRows);
  return job.tile_rows == kSmallTileRows
             ? launch_shape<Small>(set_matmul_kernel<Small>, job, job.product, job.tile_count)
             : launch_shape<Large>(set_matmul_kernel<Large>, job, job.product, job.tile_count);
}

Launch launch_of(const Matmul& product, int tile) {
  return with_index<kWarpTiles.size()>(tile, [&]<int kIndex> {
    using S = Shape<kIndex>;
    return launch_shape<S>(matmul_kernel<S>, product, product,
                           ceil_div(product.rows, +S::kBlockRows));
  });
}

}  // namespace reasoning_core::cuda
