// What becomes of a product's sums. Both kinds of matmul kernel hold them in the same registers.
#pragma once

#include "backend/cuda/kernels/activation.h"

namespace reasoning_core::cuda {

// One tile of sums has this many rows.
constexpr int kTileRows = 8;

// Calls write(at, low, high) for this lane's rows. `at` points to `column` of the row in `to`,
// `low` is the lane's output of the panel, and `high` is the one 8 further on.
template <int kTiles, class Target, class Write>
RC_DEVICE void for_each_row(const Matmul& product, int first_row, int output, const Target& to,
                            int column, const float (&sums)[kTiles][4], const Write& write) {
  const float* bias = product.matrix.bias;
  const float low = bias ? bias[output] : 0;
  const float high = bias ? bias[output + 8] : 0;
  const float* factors = product.matrix.factors;
  const float low_scale = product.in_scale * (factors ? factors[output] : 1);
  const float high_scale = product.in_scale * (factors ? factors[output + 8] : 1);
  const int own_row = first_row + lane_index() % 4 * 2;
  auto* at = to[own_row] + column;
  RC_UNROLL for (int i = 0; i < 2 * kTiles; ++i) {
    if (i / 2 * kTileRows + i % 2 < product.rows - own_row) {
      write(at, fmaf(sums[i / 2][i % 2], low_scale, low),
            fmaf(sums[i / 2][2 + i % 2], high_scale, high));
    }
    at += (i % 2 == 0 ? 1 : kTileRows - 1) * to.stride;
  }
}

RC_DEVICE void update_hidden(const Matmul& product, Half& hidden, float sum) {
  const OperandType type = product.hidden.type;
  if (product.epilogue == Epilogue::kActivate)
    sum = activate_gate(product.activation, sum) * (1 / kHeadroom);
  if (product.epilogue == Epilogue::kGate)
    sum = from_operand(type, hidden) * activate_up(product.activation, sum);
  hidden = to_operand(type, sum);
}

template <int kTiles>
RC_DEVICE void write_panel(const Matmul& product, int first_row, int panel,
                           const float (&sums)[kTiles][4]) {
  const int output = panel * kPanelOutputs + lane_index() / 4;
  const bool is_gated = product.epilogue == Epilogue::kGated;
  const int column = is_gated ? output - panel * 8 : output;
  if (column >= product.matrix.outputs) return;
  const bool has_high = output + 8 < product.matrix.outputs;
  const auto write_to = [&](const auto& to, const auto& write) {
    for_each_row(product, first_row, output, to, column, sums, write);
  };
  if (is_gated) {
    write_to(product.hidden, [&](Half* at, float gate, float up) {
      *at = to_operand(product.hidden.type, activate_gate(product.activation, gate) *
                                                activate_up(product.activation, up) *
                                                (1 / kHeadroom));
    });
  } else if (product.epilogue == Epilogue::kAdd) {
    write_to(product.out, [&](float* at, float low, float high) {
      add_in_memory(at, low * product.multiplier);
      if (has_high) add_in_memory(at + 8, high * product.multiplier);
    });
  } else if (product.epilogue == Epilogue::kStore) {
    write_to(product.out, [&](float* at, float low, float high) {
      at[0] = low;
      if (has_high) at[8] = high;
    });
  } else {
    write_to(product.hidden, [&](Half* at, float low, float high) {
      update_hidden(product, at[0], low);
      if (has_high) update_hidden(product, at[8], high);
    });
  }
}

}  // namespace reasoning_core::cuda
