#include "backend/cuda/products.h"

#include <algorithm>
#include <ranges>

namespace reasoning_core::cuda {
namespace {

Matmul product_of(const PackedMatrix& matrix, Operands in, float in_scale, int rows,
                  const Products::Output& output) {
  return {matrix,
          in,
          output.out,
          output.hidden,
          output.epilogue,
          rows,
          in_scale,
          group_bytes(matrix.format),
          output.multiplier,
          0,
          output.activation};
}

Rows<const float> source_of(const BufferOf<float>& in) { return in.read(); }
Operands source_of(const OperandBuffer& in) { return in.operands(); }
float scale_of(const BufferOf<float>& /*in*/) { return 1; }
float scale_of(const OperandBuffer& in) { return in.scale; }

// These are the microseconds that a multiprocessor of an H100 takes over each tile, with 4,096
// inputs.
constexpr std::array<int, kWarpTiles.size()> kWarpCosts{10, 18, 20, 42};
constexpr std::array<int, kWarpgroupTiles.size()> kWarpgroupCosts{9, 10, 11, 13, 18, 27, 48};
// Up to this many rows, a product is bound by memory. It then needs a block on every
// multiprocessor, since fewer cannot use the whole bandwidth.
constexpr int kFewRows = 64;

// The product lasts as long as the multiprocessor that has the most tiles needs.
int best_tile(std::span<const ProductTile> tiles, std::span<const int> costs, const Matmul& product,
              int multiprocessors) {
  return std::ranges::min(std::views::iota(0, count_of(tiles)), {}, [&](int index) {
    const auto [outputs, rows] = tiles[index];
    const int count =
        ceil_div(product.rows, rows) * (product.matrix.panels * kPanelOutputs / outputs);
    const bool leaves_idle = product.rows <= kFewRows && count < multiprocessors * 15 / 16;
    return std::pair(leaves_idle, ceil_div(count, multiprocessors) * costs[index]);
  });
}

}  // namespace

Products::Products(const ModelSpec& spec, const Gpu& gpu, OperandType type, LaunchQueue& queue)
    : multiprocessors_(gpu.multiprocessors),
      has_warpgroups_(gpu.is_hopper()),
      type_(type),
      queue_(&queue) {
  for (const LayerSpec& layer : spec.layers) {
    if (const ExpertsSpec* experts = layer.experts())
      allow_for_inputs(experts->routing.chosen, std::max(spec.hidden_size, experts->size));
    if (const LatentAttentionSpec* latent = layer.latent())
      allow_for_inputs(latent->absorbed.heads,
                       std::max(latent->plain_dim, latent->absorbed.latent_dim));
  }
}

void Products::allow_for(const Encoding& encoding) {
  allow_for_inputs(1, count_of(encoding.order));
}

void Products::allow_for_inputs(int rows_each, int inputs) {
  gathered_width_ =
      std::max(gathered_width_, std::size_t{1} * rows_each * round_up(inputs, kMatrixPadding));
}

void Products::reserve(int rows) { gathered_.grow_to(sizeof(Half) * rows * gathered_width_); }

Operands Products::gathered(int inputs) const {
  return {gathered_.data<Half>(), round_up(inputs, kMatrixPadding), type_};
}

Launch Products::launch_for(const Matmul& product) const {
  if (!has_warpgroups_)
    return launch_of(product, best_tile(kWarpTiles, kWarpCosts, product, multiprocessors_));
  const int tile = best_tile(kWarpgroupTiles, kWarpgroupCosts, product, multiprocessors_);
  const TensorMap inputs = map_operands(product.in, product.rows, kWarpgroupTiles[tile].rows);
  return warpgroup_launch_of(product, tile, inputs, multiprocessors_);
}

void Products::run(const OperandBuffer& in, int rows, std::span<const PackedSegment> matrix,
                   const Output& output) {
  rows = queue_->cover(rows);
  for (const auto& [packed, first_output] : matrix) {
    Matmul product = product_of(packed, in.operands(), in.scale, rows, output);
    if (product.out.data) product.out.data += first_output;
    if (packed.order) {
      queue_->add(launch_of(GatherColumns{in.operands(), gathered(packed.inputs), packed.order,
                                          rows, packed.inputs}));
      product.in = gathered(packed.inputs);
    }
    queue_->add(launch_for(product));
  }
}

void Products::run_experts(const OperandBuffer& in, bool is_sorted, const SortRoutes& routes,
                           const Table& table, const Output& output) {
  Operands inputs = in.operands();
  if (!is_sorted || table.any_order) {
    queue_->add(launch_of(GatherForSet<Operands>{.from = inputs,
                                                 .to = gathered(in.columns()),
                                                 .matrices = table.matrices,
                                                 .ends = routes.ends,
                                                 .head_rows = 0,
                                                 .head_step = 0,
                                                 .is_sorted = is_sorted ? 1 : 0,
                                                 .rows = routes.routes}));
    inputs = gathered(in.columns());
  }
  for (const PackedMatrix& kind : table.kinds) {
    queue_->add(
        launch_of(SetMatmul{.product = product_of(kind, inputs, in.scale, routes.routes, output),
                            .matrices = table.matrices,
                            .tiles = routes.tiles,
                            .tile_count = routes.tile_count,
                            .tile_rows = routes.tile_rows,
                            .head_step = 0}));
  }
}

template <class Buffer>
void Products::run_heads(const Buffer& in, int rows, const Table& table, const Output& output,
                         int columns) {
  rows = queue_->cover(rows);
  const int heads = count_of(table.on_host);
  const Operands inputs = gathered(table.kinds.front().inputs);
  queue_->add(launch_of(GatherForSet<decltype(source_of(in))>{.from = source_of(in),
                                                              .to = inputs,
                                                              .matrices = table.matrices,
                                                              .ends = nullptr,
                                                              .head_rows = rows,
                                                              .head_step = in.columns() / heads,
                                                              .is_sorted = 0,
                                                              .rows = rows * heads}));
  const int tile_rows = rows <= kSmallTileRows ? kSmallTileRows : kLargeTileRows;
  for (const PackedMatrix& kind : table.kinds) {
    queue_->add(launch_of(SetMatmul{.product = product_of(kind, inputs, scale_of(in), rows, output),
                                    .matrices = table.matrices,
                                    .tiles = nullptr,
                                    .tile_count = heads * ceil_div(rows, tile_rows),
                                    .tile_rows = tile_rows,
                                    .head_step = columns / heads}));
  }
}

template void Products::run_heads(const BufferOf<float>&, int, const Table&, const Output&, int);
template void Products::run_heads(const OperandBuffer&, int, const Table&, const Output&, int);

}  // namespace reasoning_core::cuda
