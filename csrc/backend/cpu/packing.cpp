#include "backend/cpu/packing.h"

#include <algorithm>
#include <vector>

#include "backend/cpu/quantised_panel.h"
#include "base/numeric.h"

namespace reasoning_core::cpu {
namespace {

constexpr int kPanelsAtOnce = 256;

// Returns where an output's weight stands among the 2 * lanes that a panel has for one input.
int place_in_panel(WeightFormat format, int lanes, int column) {
  return format.codes == Codes::kBf16 ? column % lanes * 2 + column / lanes : column;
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

QuantisedPanel panel_of(const PackedMatrix& matrix, int lanes) {
  return {matrix.format, matrix.inputs, matrix.scale_inputs, lanes};
}

std::size_t bytes_for_output(const Encoding& encoding, int inputs) {
  if (encoding.format.scales == Scales::kNone)
    return std::size_t{1} * inputs * code_bits(encoding.format.codes) / 8;
  return QuantisedPanel(encoding.format, inputs, encoding.scale_inputs, 1).output_bytes();
}

}  // namespace

std::size_t packed_bytes(const Encoding& encoding, int outputs, int inputs) {
  return outputs * bytes_for_output(encoding, inputs);
}

Packer::Packer(int lanes, Arena& arena, ThreadPool& pool, LoadPlan& plan)
    : lanes_(lanes), arena_(&arena), pool_(&pool), plan_(&plan) {}

PackedMatrix Packer::stacked(const Segment& segment) {
  const int width = 2 * lanes_;
  return pack(segment, ceil_div(segment.outputs, width), [&](int panel) {
    std::vector<Slice> slices;
    int start = panel * width;  // The panel's first output, counted from this part's first.
    for (const Linear* part : segment.parts) {
      const int first = std::max(start, 0);
      const int end = std::min(start + width, part->weight.rows);
      if (first < end) slices.push_back({part, first, end - first, first - start});
      start -= part->weight.rows;
    }
    return slices;
  });
}

PackedMatrix Packer::gated(const Segment& segment) {
  const Linear* gate = segment.parts[0];
  return pack(segment, ceil_div(gate->weight.rows, lanes_), [&](int panel) {
    const int first = panel * lanes_;
    const int rows = std::min(lanes_, gate->weight.rows - first);
    return std::vector<Slice>{{gate, first, rows, 0}, {segment.parts[1], first, rows, lanes_}};
  });
}

template <class Element>
Element* Packer::allocate(std::size_t count) {
  return reinterpret_cast<Element*>(arena_->allocate(count * sizeof(Element)));
}

PackedMatrix Packer::pack(const Segment& segment, int panels, const SlicesOfPanel& slices_of) {
  const Encoding& encoding = segment.encoding;
  const std::size_t width = 2 * lanes_;
  const int inputs = segment.parts.front()->weight.columns;
  const int blocks = ceil_div(panels, 2);
  const std::size_t padded = 2 * width * blocks;
  float* bias = segment.parts.front()->bias ? allocate<float>(padded) : nullptr;
  float* factors = encoding.format.scales != Scales::kNone ? allocate<float>(padded) : nullptr;
  int* order = encoding.order.empty() ? nullptr : allocate<int>(inputs);
  std::ranges::copy(encoding.order, order);
  const std::size_t panel_bytes = width * bytes_for_output(encoding, inputs);
  auto* data = allocate<std::byte>(2 * panel_bytes * blocks);
  const PackedMatrix matrix{
      encoding.format, inputs, encoding.scale_inputs,       blocks, panel_bytes, data, bias,
      factors,         order,  encoding.fine_inputs ? 2 : 1};

  const auto pack_panel = [&](int panel) {
    const std::vector<Slice> slices = slices_of(panel);
    if (!factors) pack_floats(matrix, slices, data + panel * panel_bytes);
    for (const auto& [part, first_row, rows, first_column] : slices) {
      if (const auto& source = part->bias)
        source->as_column().read_rows_as_floats(first_row, rows,
                                                bias + panel * width + first_column);
      if (!factors) continue;
      int column = first_column;
      for (const EncodedOutput& output : encode(part->weight, encoding, first_row, rows)) {
        panel_of(matrix, lanes_).write(output, column, data + panel * panel_bytes);
        factors[panel * width + column++] = output.factor;
      }
    }
  };
  for (int done = 0, reported = 0; done < panels; done += kPanelsAtOnce) {
    const int count = std::min(kPanelsAtOnce, panels - done);
    pool_->run(count, [&](int task, int /*thread*/) { pack_panel(done + task); });
    const int outputs = std::min(segment.outputs, (done + count) * 2 * lanes_);
    plan_->advance(std::size_t{1} * (outputs - reported) * inputs);
    reported = outputs;
  }
  return matrix;
}

void Packer::pack_floats(const PackedMatrix& matrix, std::span<const Slice> slices,
                         std::byte* panel) const {
  const auto pack_as = [&]<class Element>(std::vector<Element> rows) {
    const std::size_t inputs = matrix.inputs;
    rows.resize(inputs * 2 * lanes_);
    for (const Slice& slice : slices)
      slice.part->weight.read_rows(slice.first_row, slice.rows, &rows[slice.column * inputs]);
    transpose(matrix, lanes_, rows.data(), panel);
  };
  if (matrix.format.codes == Codes::kF32) {
    pack_as(std::vector<float>());
  } else {
    pack_as(std::vector<std::uint16_t>());
  }
}

void unpack_row(const PackedMatrix& matrix, int lanes, int row, float* out) {
  const int width = 2 * lanes;
  const std::byte* panel = matrix.data + row / width * matrix.panel_bytes;
  if (matrix.factors) {
    std::vector<float> weights(matrix.inputs);
    panel_of(matrix, lanes).read(panel, row % width, weights.data());
    for (int k = 0; k < matrix.inputs; ++k)
      out[matrix.order ? matrix.order[k] : k] = weights[k] * matrix.factors[row];
    return;
  }
  std::ptrdiff_t at = place_in_panel(matrix.format, lanes, row % width);
  for (int k = 0; k < matrix.inputs; ++k, at += width) {
    if (matrix.format.codes == Codes::kF32) {
      out[k] = reinterpret_cast<const float*>(panel)[at];
    } else {
      const std::uint16_t bits = reinterpret_cast<const std::uint16_t*>(panel)[at];
      out[k] = matrix.format.codes == Codes::kBf16 ? bf16_to_float(bits) : f16_to_float(bits);
    }
  }
}

}  // namespace reasoning_core::cpu
