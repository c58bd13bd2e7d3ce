#include "backend/cuda/packing.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "backend/formats.h"
#include "backend/quantise.h"
#include "base/fail.h"
#include "base/numeric.h"

namespace reasoning_core::cuda {
namespace {

constexpr std::size_t kPieceBytes = std::size_t{16} << 20;

void check_range(std::span<const float> weights) {
  int outside = 0;
  for (const float weight : weights) outside += std::abs(weight) <= kLargestHalf ? 0 : 1;
  if (outside == 0) return;
  fail(ErrorCode::kModel,
       "a weight is not finite, or is beyond the range of float16, in which the ",
       "GPU computes. The checkpoint may be damaged; if it is not, use device=\"cpu\".");
}

void narrow_group(const float* weights, int output, std::byte* group) {
  Half halves[kGroupInputs];
  std::transform(weights, weights + kGroupInputs, halves, float_to_f16);
  for (int input = 0; input < kGroupInputs; input += 2) {
    std::memcpy(group + 2 * weight_place(WeightFormat::kF16, output, input), &halves[input],
                sizeof(Word));
  }
}

void quantise_group(const float* weights, int output, std::byte* group) {
  const float wanted = bf16_to_float(group_scale({weights, kGroupInputs}));
  Half scale = float_to_f16(wanted);
  if (f16_to_float(scale) < wanted) ++scale;  // Only a tiny one loses bits.
  std::memcpy(group + kGroupWeights + 2 * scale_place(output), &scale, sizeof scale);
  const float inverse = 1 / f16_to_float(scale);
  for (int input = 0; input < kGroupInputs; ++input) {
    const int level = nearest_int8(weights[input] * inverse) + kInt8Bias;
    group[weight_place(WeightFormat::kInt8, output, input)] = static_cast<std::byte>(level);
  }
}

// Tensor cores multiply float16, so that is the format of every matrix that is not quantised.
WeightFormat format_on_gpu(Precision precision) { return weight_format(DType::kF16, precision); }

}  // namespace

std::size_t packed_bytes(int outputs, int inputs, Precision precision) {
  const std::size_t panels = round_up(outputs, kMatrixPadding) / kPanelOutputs;
  return panels * (round_up(inputs, kMatrixPadding) / kGroupInputs) *
         group_bytes(format_on_gpu(precision));
}

Packer::Packer(Precision precision, int threads, const Stream& stream,
               std::vector<DeviceMemory>& kept, std::function<void()> between_pieces)
    : precision_(precision),
      pool_(threads),
      stream_(&stream),
      kept_(&kept),
      between_pieces_(std::move(between_pieces)) {}

// The staging memory may still be being read.
Packer::~Packer() { cudaStreamSynchronize(stream_->get()); }

PackedMatrix Packer::stacked(std::span<const Linear* const> parts) {
  std::vector<Source> sources;
  for (const Linear* part : parts) {
    for (int row = 0; row < part->weight.rows; ++row) sources.push_back({part, row});
  }
  const int outputs = count_of(sources);
  return pack(std::move(sources), outputs);
}

PackedMatrix Packer::gated(const Linear& gate, const Linear& up) {
  constexpr int kGates = kPanelOutputs / 2;
  std::vector<Source> sources(2 * round_up(gate.weight.rows, kGates));
  for (int row = 0; row < gate.weight.rows; ++row) {
    const int place = row / kGates * kPanelOutputs + row % kGates;
    sources[place] = {&gate, row};
    sources[place + kGates] = {&up, row};
  }
  return pack(std::move(sources), gate.weight.rows);
}

PackedMatrix Packer::pack(std::vector<Source> sources, int outputs) {
  const int inputs = sources.front().part->weight.columns;
  const WeightFormat format =
      format_on_gpu(sources.front().part->may_quantise ? precision_ : Precision::kAuto);
  sources.resize(round_up(count_of(sources), kMatrixPadding));
  PackedMatrix matrix{.bias = pack_bias(sources),
                      .outputs = outputs,
                      .panels = count_of(sources) / kPanelOutputs,
                      .groups = round_up(inputs, kMatrixPadding) / kGroupInputs,
                      .format = format};
  const std::size_t panel_bytes = std::size_t{1} * matrix.groups * group_bytes(format);
  std::byte* data = kept_->emplace_back(matrix.panels * panel_bytes).data();
  matrix.data = data;
  const int at_once = static_cast<int>(ceil_div(kPieceBytes, panel_bytes));
  for (int first = 0; first < matrix.panels; first += at_once) {
    const int panels = std::min(at_once, matrix.panels - first);
    send(data + first * panel_bytes, panels * panel_bytes, [&](std::byte* piece) {
      pool_.run(panels, [&](int panel, int /*thread*/) {
        pack_panel(std::span(sources).subspan((first + panel) * kPanelOutputs, kPanelOutputs),
                   inputs, format, piece + panel * panel_bytes);
      });
    });
  }
  return matrix;
}

void Packer::pack_panel(std::span<const Source> sources, int inputs, WeightFormat format,
                        std::byte* panel) {
  const auto pack_group = format == WeightFormat::kInt8 ? quantise_group : narrow_group;
  std::vector<float> weights(round_up(inputs, kMatrixPadding));
  for (int output = 0; output < kPanelOutputs; ++output) {
    if (const auto [part, row] = sources[output]; part) {
      part->weight.read_rows_as_floats(row, 1, weights.data());
      check_range(weights);
    } else {
      std::ranges::fill(weights, 0);
    }
    for (int group = 0; group < count_of(weights) / kGroupInputs; ++group) {
      pack_group(&weights[group * kGroupInputs], output, panel + group * group_bytes(format));
    }
  }
}

const float* Packer::pack_bias(std::span<const Source> sources) {
  if (!sources.front().part->bias) return nullptr;
  std::vector<float> bias(sources.size());
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const auto [part, row] = sources[i];
    if (!part) continue;
    if (const auto& source = part->bias) source->as_column().read_rows_as_floats(row, 1, &bias[i]);
  }
  return vector(std::move(bias));
}

const float* Packer::vector(std::vector<float> values) {
  values.resize(round_up(count_of(values), kMatrixPadding));
  const std::size_t bytes = values.size() * sizeof(float);
  const DeviceMemory& memory = kept_->emplace_back(bytes);
  send(memory.data(), bytes, [&](std::byte* piece) { std::memcpy(piece, values.data(), bytes); });
  return memory.data<float>();
}

void Packer::send(std::byte* to, std::size_t bytes, const std::function<void(std::byte*)>& fill) {
  if (between_pieces_) between_pieces_();
  Staging& staging = staging_[pieces_++ % staging_.size()];
  staging.sent.wait();
  staging.memory.grow_to(bytes);
  fill(staging.memory.data());
  stream_->upload(to, staging.memory.data(), bytes);
  staging.sent.record(*stream_);
}

}  // namespace reasoning_core::cuda
