// Each output is one chain of mma over the inputs, in order, with the weights as operand A. Shapes
// only choose which chains run side by side, so no result depends on the number of rows.
#include "backend/cuda/kernels/activation.h"
#include "backend/cuda/kernels/weights.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kThreads = 4 * kWarpLanes;
constexpr int kTileRows = 8;

// A block is 2 by 2 warps. Each multiplies kPanels panels by kTiles tiles of rows, and a stage of
// the pipeline holds kGroups groups of inputs.
template <int kWarpPanels, int kWarpTiles, int kStageGroups, int kPipelineStages>
struct Shape {
  static constexpr int kPanels = kWarpPanels;
  static constexpr int kTiles = kWarpTiles;
  static constexpr int kGroups = kStageGroups;
  static constexpr int kStages = kPipelineStages;
  static constexpr int kBlockPanels = 2 * kPanels;
  static constexpr int kBlockRows = 2 * kTiles * kTileRows;
  static constexpr int kRowChunks = kGroups * kGroupInputs * 2 / kChunkBytes;
  static constexpr int kInputBytes = kBlockRows * kRowChunks * kChunkBytes;

  // A stage is the rows' inputs, swizzled, and then [panel][group] of weights. Rounding keeps the
  // next stage's rows at the start of the banks.
  static constexpr int stage_bytes(int bytes_in_group) {
    return round_up(kInputBytes + kBlockPanels * kGroups * bytes_in_group, 128);
  }
  static constexpr int blocks(const Matmul& product) {
    return ceil_div(product.rows, kBlockRows) * (product.matrix.panels / kBlockPanels);
  }
};

// With few rows the wait is for memory. Narrow blocks give every multiprocessor a stream to read
// even from a matrix of 4,096 outputs, and a long pipeline keeps 40 KiB of each in flight.
using FewRows = Shape<1, 1, 4, 6>;
using SomeRows = Shape<2, 4, 2, 5>;
using ManyRows = Shape<4, 8, 2, 3>;  // 96 KiB, which is all that sm_86 and sm_89 allow a block.

// A loader does this thread's share of bringing in a block's operands, stage after stage.
template <class S, class F>
class Loader {
 public:
  RC_DEVICE Loader(const Matmul& product, int first_row, int first_panel)
      : panel_bytes_(product.matrix.groups() * F::kGroupBytes),
        pass_stride_(kPassRows * static_cast<int>(product.in.stride)),
        rows_left_(product.rows - first_row - row()),
        weights_(product.matrix.data + std::ptrdiff_t{first_panel} * panel_bytes_ +
                 thread_index() * kChunkBytes),
        inputs_(product.in[first_row + row()] + chunk() * kChunkBytes / 2) {}

  RC_DEVICE void load_next(std::byte* stage) {
    std::byte* to = stage + S::kInputBytes + thread_index() * kChunkBytes;
    const std::byte* from = weights_;
    RC_UNROLL for (int panel = 0; panel < S::kBlockPanels; ++panel, from += panel_bytes_) {
      RC_UNROLL for (int at = 0; at < kPanelShare; at += kPassBytes) {
        if (thread_index() * kChunkBytes >= kPanelShare - at) continue;
        copy_async(to + panel * kPanelShare + at, from + at);
      }
    }
    // Rows past the last are left as they are: each reaches only its own sums, which are dropped.
    to = stage + swizzled<S::kRowChunks>(row(), chunk());
    const Half* input = inputs_;
    RC_UNROLL for (int pass = 0; pass < S::kBlockRows / kPassRows; ++pass, input += pass_stride_) {
      if (pass * kPassRows < rows_left_) copy_async(to + pass * kPassBytes, input);
    }
    weights_ += kPanelShare;
    inputs_ += S::kGroups * kGroupInputs;
  }

 private:
  // A pass is one chunk from each thread.
  static constexpr int kPassBytes = kThreads * kChunkBytes;
  static constexpr int kPassRows = kThreads / S::kRowChunks;
  static constexpr int kPanelShare = S::kGroups * F::kGroupBytes;  // Bytes in a stage.

  RC_DEVICE static int row() { return thread_index() / S::kRowChunks; }
  RC_DEVICE static int chunk() { return thread_index() % S::kRowChunks; }

  int panel_bytes_;
  int pass_stride_;
  int rows_left_;
  const std::byte* weights_;
  const Half* inputs_;
};

template <class S, class F>
RC_DEVICE void multiply_stage(const std::byte* stage, int warp_row, int warp_panel,
                              float (&sums)[S::kPanels][S::kTiles][4]) {
  RC_UNROLL for (int group = 0; group < S::kGroups; ++group) {
    Word inputs[S::kTiles][4];
    RC_UNROLL for (int tile = 0; tile < S::kTiles; ++tile) {
      load_swizzled<S::kRowChunks>(inputs[tile], stage, warp_row + tile * kTileRows, group);
    }
    RC_UNROLL for (int panel = 0; panel < S::kPanels; ++panel) {
      const int place = (warp_panel + panel) * S::kGroups + group;
      Word weights[2][4];
      load_weights<F>(stage + S::kInputBytes + place * F::kGroupBytes, weights);
      RC_UNROLL for (int step = 0; step < 2; ++step) {
        RC_UNROLL for (int tile = 0; tile < S::kTiles; ++tile) {
          mma(sums[panel][tile], weights[step], inputs[tile][2 * step], inputs[tile][2 * step + 1]);
        }
      }
    }
  }
}

// Calls write(row, low, high) for this lane's rows. `low` is its output of the panel, and `high`
// the one 8 further on.
template <int kTiles, class Write>
RC_DEVICE void for_each_row(const Matmul& product, int first_row, int output,
                            const float (&sums)[kTiles][4], const Write& write) {
  const float* bias = product.matrix.bias;
  const float low = bias ? bias[output] : 0;
  const float high = bias ? bias[output + 8] : 0;
  const float* factors = product.matrix.factors;
  const float low_scale = product.in_scale * (factors ? factors[output] : 1);
  const float high_scale = product.in_scale * (factors ? factors[output + 8] : 1);
  RC_UNROLL for (int i = 0; i < 2 * kTiles; ++i) {
    const int row = first_row + i / 2 * kTileRows + lane_index() % 4 * 2 + i % 2;
    if (row >= product.rows) continue;
    write(row, fmaf(sums[i / 2][i % 2], low_scale, low),
          fmaf(sums[i / 2][2 + i % 2], high_scale, high));
  }
}

template <int kTiles>
RC_DEVICE void write_panel(const Matmul& product, int first_row, int panel,
                           const float (&sums)[kTiles][4]) {
  const int output = panel * kPanelOutputs + lane_index() / 4;
  const int outputs = product.matrix.outputs;
  if (product.epilogue == Epilogue::kGated) {
    const int gate = output - panel * 8;
    if (gate >= outputs) return;
    for_each_row(product, first_row, output, sums, [&](int row, float low, float high) {
      product.hidden[row][gate] = to_half(activate_gate(product.activation, low) *
                                          activate_up(product.activation, high) * (1 / kHeadroom));
    });
  } else if (product.epilogue == Epilogue::kAdd) {
    const auto multiplier = static_cast<float>(product.multiplier);
    for_each_row(product, first_row, output, sums, [&](int row, float low, float high) {
      if (output < outputs) add_in_memory(product.out[row] + output, low * multiplier);
      if (output + 8 < outputs) add_in_memory(product.out[row] + output + 8, high * multiplier);
    });
  } else if (product.epilogue != Epilogue::kStore) {
    const auto update = [&](Half& hidden, float sum) {
      if (product.epilogue == Epilogue::kActivate)
        sum = activate_gate(product.activation, sum) * (1 / kHeadroom);
      hidden = to_half(product.epilogue == Epilogue::kGate
                           ? low_half(hidden) * activate_up(product.activation, sum)
                           : sum);
    };
    for_each_row(product, first_row, output, sums, [&](int row, float low, float high) {
      if (output < outputs) update(product.hidden[row][output], low);
      if (output + 8 < outputs) update(product.hidden[row][output + 8], high);
    });
  } else {
    for_each_row(product, first_row, output, sums, [&](int row, float low, float high) {
      if (output < outputs) product.out[row][output] = low;
      if (output + 8 < outputs) product.out[row][output + 8] = high;
    });
  }
}

template <class S, class F>
RC_DEVICE void multiply_block(const Matmul& product, int first_row, int first_panel) {
  const int warp_row = warp_index() / 2 * S::kTiles * kTileRows;
  const int warp_panel = warp_index() % 2 * S::kPanels;
  const auto stage_at = [](int stage) {
    return shared_memory() + stage * S::stage_bytes(F::kGroupBytes);
  };

  Loader<S, F> loader(product, first_row, first_panel);
  float sums[S::kPanels][S::kTiles][4] = {};
  pipeline<S::kStages>(
      product.matrix.groups() / S::kGroups,
      [&](int /*item*/, int stage) { loader.load_next(stage_at(stage)); },
      [&](int /*item*/, int stage) {
        if (first_row + warp_row >= product.rows) return;
        multiply_stage<S, F>(stage_at(stage), warp_row, warp_panel, sums);
      });

  RC_UNROLL for (int panel = 0; panel < S::kPanels; ++panel) {
    write_panel(product, first_row + warp_row, first_panel + warp_panel + panel, sums[panel]);
  }
}

template <class S, class F>
__global__ void __launch_bounds__(kThreads, 1) matmul_kernel(const Matmul product) {
  // Neighbouring blocks share their weights, which then come from memory once.
  const int row_blocks = ceil_div(product.rows, int{S::kBlockRows});
  multiply_block<S, F>(product, block_index() % row_blocks * S::kBlockRows,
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
template <class S, class F>
__global__ void __launch_bounds__(kThreads, 1) set_matmul_kernel(const SetMatmul job) {
  const Matmul product = product_of_tile<S>(job, block_index() % job.tile_count);
  const WeightFormat format = product.matrix.format;
  if (product.rows == 0 || format.codes != F::kCodes || format.scales != F::kScales) return;
  multiply_block<S, F>(product, 0, block_index() / job.tile_count * S::kBlockPanels);
}

template <class S>
Launch launch_shape(const SetMatmul& job) {
  const PackedMatrix& matrix = job.product.matrix;
  return with_gpu_format(matrix.format, [&]<class F>(F /*format*/) {
    return Launch(handle_of(set_matmul_kernel<S, F>),
                  job.tile_count * (matrix.panels / S::kBlockPanels), kThreads,
                  S::kStages * S::stage_bytes(F::kGroupBytes), job);
  });
}

template <class S>
Launch launch_shape(const Matmul& product) {
  return with_gpu_format(product.matrix.format, [&]<class F>(F /*format*/) {
    return Launch(handle_of(matmul_kernel<S, F>), S::blocks(product), kThreads,
                  S::kStages * S::stage_bytes(F::kGroupBytes), product);
  });
}

}  // namespace

Launch launch_of(const SetMatmul& job) {
  static_assert(FewRows::kBlockRows == kSmallTileRows && SomeRows::kBlockRows == kLargeTileRows);
  return job.tile_rows == kSmallTileRows ? launch_shape<FewRows>(job) : launch_shape<SomeRows>(job);
}

Launch launch_of(const Matmul& product) {
  if (product.rows <= 2 * FewRows::kBlockRows) return launch_shape<FewRows>(product);
  if (product.rows <= SomeRows::kBlockRows || ManyRows::blocks(product) < product.multiprocessors) {
    return launch_shape<SomeRows>(product);
  }
  return launch_shape<ManyRows>(product);
}

}  // namespace reasoning_core::cuda
