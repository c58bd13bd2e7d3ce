#include "backend/cuda/products.h"

#include <algorithm>

namespace reasoning_core::cuda {
namespace {

Rows<const Half> read_only(Rows<Half> rows) { return {rows.data, rows.stride}; }

}  // namespace

Products::Products(const ModelSpec& spec, int multiprocessors, LaunchQueue& queue)
    : multiprocessors_(multiprocessors), queue_(&queue) {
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

Rows<Half> Products::gathered(int inputs) const {
  return {gathered_.data<Half>(), round_up(inputs, kMatrixPadding)};
}

Matmul Products::product_of(const PackedMatrix& matrix, Rows<const Half> in, float in_scale,
                            int rows, const Output& output) const {
  return {matrix, in,       output.out,       output.hidden,     output.epilogue,
          rows,   in_scale, multiprocessors_, output.multiplier, output.activation};
}

void Products::run(const BufferOf<Half>& in, int rows, std::span<const PackedSegment> matrix,
                   const Output& output) {
  for (const auto& [packed, first_output] : matrix) {
    Matmul product = product_of(packed, in.read(), in.scale, rows, output);
    if (product.out.data) product.out.data += first_output;
    if (packed.order) {
      queue_->add(launch_of(
          GatherColumns{in.read(), gathered(packed.inputs), packed.order, rows, packed.inputs}));
      product.in = read_only(gathered(packed.inputs));
    }
    queue_->add(launch_of(product));
  }
}

void Products::run_experts(const BufferOf<Half>& in, bool is_sorted, const SortRoutes& routes,
                           const Table& table, const Output& output) {
  Rows<const Half> inputs = in.read();
  if (!is_sorted || table.any_order) {
    queue_->add(launch_of(GatherForSet<Half>{.from = inputs,
                                             .to = gathered(in.columns()),
                                             .matrices = table.matrices,
                                             .ends = routes.ends,
                                             .head_rows = 0,
                                             .head_step = 0,
                                             .is_sorted = is_sorted ? 1 : 0,
                                             .rows = routes.routes}));
    inputs = read_only(gathered(in.columns()));
  }
  for (const PackedMatrix& kind : table.kinds) {
    queue_->add(
        launch_of(SetMatmul{.product = product_of(kind, inputs, in.scale, routes.routes, output),
                            .matrices = table.matrices,
                            .tiles = routes.tiles,
                            .tile_count = static_cast<int>(routes.tile_count),
                            .tile_rows = routes.tile_rows,
                            .head_step = 0}));
  }
}

template <class Element>
void Products::run_heads(const BufferOf<Element>& in, int rows, const Table& table,
                         const Output& output, int columns) {
  const Rows<Half> inputs = gathered(table.kinds.front().inputs);
  queue_->add(launch_of(GatherForSet<Element>{.from = in.read(),
                                              .to = inputs,
                                              .matrices = table.matrices,
                                              .ends = nullptr,
                                              .head_rows = rows,
                                              .head_step = in.columns() / table.count,
                                              .is_sorted = 0,
                                              .rows = rows * table.count}));
  const int tile_rows = rows <= kSmallTileRows ? kSmallTileRows : kLargeTileRows;
  for (const PackedMatrix& kind : table.kinds) {
    queue_->add(
        launch_of(SetMatmul{.product = product_of(kind, read_only(inputs), in.scale, rows, output),
                            .matrices = table.matrices,
                            .tiles = nullptr,
                            .tile_count = table.count * ceil_div(rows, tile_rows),
                            .tile_rows = tile_rows,
                            .head_step = columns / table.count}));
  }
}

template void Products::run_heads(const BufferOf<float>&, int, const Table&, const Output&, int);
template void Products::run_heads(const BufferOf<Half>&, int, const Table&, const Output&, int);

}  // namespace reasoning_core::cuda
