#include "backend/cpu/packing.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "backend/formats.h"
#include "backend/quantise.h"
#include "base/numeric.h"

namespace reasoning_core::cpu {
namespace {

constexpr int kPanelsAtOnce = 256;

// Returns where an output's weight stands among the 2 * lanes that a panel has for one input.
int place_in_panel(WeightFormat format, int lanes, int column) {
  return format == WeightFormat::kBf16 ? column % lanes * 2 + column / lanes : column;
}

// `rows` has the shape [2 * lanes][inputs]
template <class Element>
void transpose(const PackedMatrix& matrix, int lanes, const Element* rows, std::byte* panel) {
  constexpr int kInputsAtOnce = 64;  // So that the scattered writes stay in the first-level cache.
  const std::ptrdiff_t width = 2 * lanes;
  for (int first = 0; first < matrix.inputs; first += kInputsAtOnce) {
    const int end = std::min(matrix.inputs, first + kInputsAtOnce);
    for (int column = 0; column < width; ++column) {
      const Element* from = rows + static_cast<std::ptrdiff_t>(column) * matrix.inputs;
      Element* to =
          reinterpret_cast<Element*>(panel) + place_in_panel(matrix.format, lanes, column);
      for (int k = first; k < end; ++k) to[k * width] = from[k];
    }
  }
}

// Returns where an output's scale and first code stand in an int8 panel, for the group of inputs
// that starts at `first`.
std::pair<std::size_t, std::size_t> group_offsets(int lanes, int column, int first) {
  const std::size_t width = 2 * lanes;
  const std::size_t start = width * bytes_for_output(WeightFormat::kInt8, first);
  return {start + 2 * place_in_panel(WeightFormat::kBf16, lanes, column),
          start + 2 * width + column};
}

// `rows` has the shape [2 * lanes][inputs]
void quantise(int inputs, int lanes, std::span<const float> rows, std::byte* panel) {
  for (int first = 0; first < inputs; first += kScaleGroup) {
    for (int column = 0; column < 2 * lanes; ++column) {
      const auto weights =
          rows.subspan(column * inputs + first, std::min(kScaleGroup, inputs - first));
      const std::uint16_t scale = group_scale(weights);
      const float inverse = 1 / bf16_to_float(scale);
      auto [scale_at, at] = group_offsets(lanes, column, first);
      std::memcpy(panel + scale_at, &scale, sizeof scale);
      for (const float weight : weights) {
        panel[at] = static_cast<std::byte>(nearest_int8(weight * inverse));
        at += 2 * lanes;
      }
    }
  }
}

void dequantise(int inputs, int lanes, const std::byte* panel, int column, float* out) {
  for (int first = 0; first < inputs; first += kScaleGroup) {
    auto [scale_at, at] = group_offsets(lanes, column, first);
    std::uint16_t scale = 0;
    std::memcpy(&scale, panel + scale_at, sizeof scale);
    for (int k = first; k < std::min(inputs, first + kScaleGroup); ++k, at += 2 * lanes) {
      out[k] = bf16_to_float(scale) * static_cast<float>(static_cast<std::int8_t>(panel[at]));
    }
  }
}

}  // namespace

Packer::Packer(int lanes, Precision precision, Arena& arena, ThreadPool& pool,
               std::function<void()> between_pieces)
    : lanes_(lanes),
      precision_(precision),
      arena_(&arena),
      pool_(&pool),
      between_pieces_(std::move(between_pieces)) {}

PackedMatrix Packer::stacked(std::span<const Linear* const> parts) {
  const int width = 2 * lanes_;
  int outputs = 0;
  for (const Linear* part : parts) outputs += part->weight.rows;
  return pack(parts, ceil_div(outputs, width), [&](int panel) {
    std::vector<Slice> slices;
    int start = panel * width;  // The panel's first output, counted from this part's first.
    for (const Linear* part : parts) {
      const int first = std::max(start, 0);
      const int end = std::min(start + width, part->weight.rows);
      if (first < end) slices.push_back({part, first, end - first, first - start});
      start -= part->weight.rows;
    }
    return slices;
  });
}

PackedMatrix Packer::gated(const Linear& gate, const Linear& up) {
  const std::array parts{&gate, &up};
  return pack(parts, ceil_div(gate.weight.rows, lanes_), [&](int panel) {
    const int first = panel * lanes_;
    const int rows = std::min(lanes_, gate.weight.rows - first);
    return std::vector<Slice>{{&gate, first, rows, 0}, {&up, first, rows, lanes_}};
  });
}

PackedMatrix Packer::pack(std::span<const Linear* const> parts, int panels,
                          const SlicesOfPanel& slices) {
  const std::size_t width = 2 * lanes_;
  PackedMatrix matrix;
  matrix.format = weight_format(parts, precision_);
  matrix.inputs = parts.front()->weight.columns;
  matrix.blocks = ceil_div(panels, 2);
  matrix.panel_bytes = width * bytes_for_output(matrix.format, matrix.inputs);
  float* bias = nullptr;
  if (parts.front()->bias) {
    bias = reinterpret_cast<float*>(arena_->allocate(2 * width * matrix.blocks * sizeof(float)));
  }
  std::byte* data = arena_->allocate(2 * matrix.panel_bytes * matrix.blocks);
  matrix.bias = bias;
  matrix.data = data;
  for (int done = 0; done < panels; done += kPanelsAtOnce) {
    if (between_pieces_) between_pieces_();
    pool_->run(std::min(kPanelsAtOnce, panels - done), [&](int task, int /*thread*/) {
      const int panel = done + task;
      pack_panel(matrix, slices(panel), data + panel * matrix.panel_bytes,
                 bias ? bias + panel * width : nullptr);
    });
  }
  return matrix;
}

void Packer::pack_panel(const PackedMatrix& matrix, std::span<const Slice> slices, std::byte* panel,
                        float* bias) const {
  for (const Slice& slice : slices) {
    if (const auto& source = slice.part->bias) {
      source->as_column().read_rows_as_floats(slice.first_row, slice.rows, bias + slice.column);
    }
  }
  const std::size_t inputs = matrix.inputs;
  if (matrix.format == WeightFormat::kF32 || matrix.format == WeightFormat::kInt8) {
    std::vector<float> rows(inputs * 2 * lanes_);
    for (const Slice& slice : slices) {
      slice.part->weight.read_rows_as_floats(slice.first_row, slice.rows,
                                             &rows[slice.column * inputs]);
    }
    if (matrix.format == WeightFormat::kInt8) {
      quantise(matrix.inputs, lanes_, rows, panel);
    } else {
      transpose(matrix, lanes_, rows.data(), panel);
    }
  } else {
    std::vector<std::uint16_t> rows(inputs * 2 * lanes_);
    for (const Slice& slice : slices) {
      slice.part->weight.read_rows(slice.first_row, slice.rows, &rows[slice.column * inputs]);
    }
    transpose(matrix, lanes_, rows.data(), panel);
  }
}

void unpack_row(const PackedMatrix& matrix, int lanes, int row, float* out) {
  const int width = 2 * lanes;
  const std::byte* panel = matrix.data + row / width * matrix.panel_bytes;
  if (matrix.format == WeightFormat::kInt8) {
    dequantise(matrix.inputs, lanes, panel, row % width, out);
    return;
  }
  std::ptrdiff_t at = place_in_panel(matrix.format, lanes, row % width);
  for (int k = 0; k < matrix.inputs; ++k, at += width) {
    if (matrix.format == WeightFormat::kF32) {
      out[k] = reinterpret_cast<const float*>(panel)[at];
    } else {
      const std::uint16_t bits = reinterpret_cast<const std::uint16_t*>(panel)[at];
      out[k] = matrix.format == WeightFormat::kBf16 ? bf16_to_float(bits) : f16_to_float(bits);
    }
  }
}

}  // namespace reasoning_core::cpu
