#include "backend/cuda/packing.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/fail.h"
#include "base/numeric.h"

namespace reasoning_core::cuda {
namespace {

constexpr std::size_t kPieceBytes = std::size_t{16} << 20;
constexpr std::size_t kAlignment = 256;

[[noreturn]] void refuse_weight() {
  fail(ErrorCode::kModel,
       "a weight is not finite, or is beyond the range of float16, in which the GPU multiplies. ",
       "The checkpoint may be damaged; if it is not, use operands=\"bfloat16\".");
}

// A matrix that is not quantised has the type that the tensor cores multiply.
WeightFormat format_on_gpu(const Encoding& encoding, OperandType type) {
  if (encoding.format.scales != Scales::kNone) return encoding.format;
  return type == OperandType::kF16 ? kF16Format : kBf16Format;
}

void write_halves(std::span<const float> weights, OperandType type, int output, std::byte* panel) {
  const float largest = largest_weight(type);
  const auto outside = [=](float weight) { return !(std::abs(weight) <= largest); };
  if (std::ranges::count_if(weights, outside) > 0) refuse_weight();
  std::vector<Half> halves(round_up(count_of(weights), kGroupInputs));
  if (type == OperandType::kF16) {
    std::ranges::transform(weights, halves.begin(), float_to_f16);
  } else {
    std::ranges::transform(weights, halves.begin(), float_to_bf16);
  }
  for (int input = 0; input < count_of(halves); input += 2) {
    std::byte* group = panel + input / kGroupInputs * group_bytes(kF16Format);
    std::memcpy(group + 2 * half_place(output, input % kGroupInputs), &halves[input], sizeof(Word));
  }
}

// The group must start as zeros.
void write_codes(const std::uint8_t* codes, int bits, int output, std::byte* group) {
  const auto add_bits = [](std::byte* to, int place, int value) {
    to[place / 8] |= static_cast<std::byte>(value << (place % 8));
  };
  for (int input = 0; input < kGroupInputs; ++input) {
    const int lane = lane_of(output, input);
    const int pair = pair_of(output, input);
    const int half = input % 2;
    if (bits == 8) {
      group[lane * 16 + pair / 2 * 4 + half * 2 + pair % 2] = std::byte{codes[input]};
      continue;
    }
    add_bits(group, 4 * (lane * 16 + pair / 4 * 8 + half * 4 + pair % 4), codes[input] & 15);
    if (bits > 4)
      add_bits(group + kHighBitsOffset, (bits - 4) * (lane * 16 + half * 8 + pair),
               codes[input] >> 4);
  }
}

// Every group gets its own copy of a scale that covers several.
void write_quantised(const EncodedOutput& encoded, const Encoding& encoding, int output,
                     std::byte* panel) {
  if (!std::isfinite(encoded.factor)) refuse_weight();
  const WeightFormat format = encoding.format;
  for (int first = 0; first < count_of(encoded.codes); first += kGroupInputs) {
    std::byte* group = panel + first / kGroupInputs * group_bytes(format);
    write_codes(&encoded.codes[first], code_bits(format.codes), output, group);
    const int index = first / encoding.scale_inputs;
    Half scale = encoded.scales[index];
    if (format.scales == Scales::kFp8 && index + 1 < count_of(encoded.scales))
      scale |= encoded.scales[index + 1] << 8;
    std::byte* scales = group + scales_offset(format);
    std::memcpy(scales + 2 * scale_place(output), &scale, sizeof scale);
    if (!encoded.zeros.empty())
      scales[kZerosAfterScales + scale_place(output)] = std::byte{encoded.zeros[index]};
  }
}

// Returns the start of `expected` and shortens it, or returns null if it is too short.
std::byte* take(std::span<std::byte>& expected, std::size_t bytes) {
  const std::size_t taken = round_up(bytes, kAlignment);
  if (taken > expected.size()) return nullptr;
  return std::exchange(expected, expected.subspan(taken)).data();
}

}  // namespace

std::size_t packed_bytes(const Encoding& encoding, int outputs, int inputs) {
  const std::size_t panels = round_up(outputs, kMatrixPadding) / kPanelOutputs;
  return panels * (round_up(inputs, kMatrixPadding) / kGroupInputs) *
         group_bytes(format_on_gpu(encoding, OperandType::kF16));
}

Packer::Packer(LoadPlan& plan, OperandType type, int threads, const Stream& stream,
               WeightMemory& kept)
    : plan_(&plan), type_(type), pool_(threads), stream_(&stream), kept_(&kept) {}

// The staging memory may still be being read.
Packer::~Packer() { cudaStreamSynchronize(stream_->get()); }

void Packer::expect(std::span<const Segment> segments) {
  std::size_t panels = 0;
  std::size_t fixed = 0;
  for (const Segment& segment : segments) {
    const Encoding& encoding = segment.encoding;
    panels += packed_bytes(encoding, segment.outputs, segment.parts.front()->weight.columns);
    fixed += round_up(sizeof(int) * encoding.order.size(), kAlignment);
    if (encoding.format.scales != Scales::kNone)
      fixed += sizeof(float) * round_up(segment.outputs, kMatrixPadding);
  }
  expected_panels_ = {kept_->allocate_panels(panels), panels};
  expected_fixed_ = {kept_->allocate_fixed(fixed), fixed};
}

PackedMatrix Packer::stacked(const Segment& segment, Share outputs) {
  std::vector<Source> sources;
  for (const Linear* part : segment.parts) {
    const int rows = part->weight.rows;
    for (int row = outputs.first_of(rows); row < outputs.end_of(rows); ++row)
      sources.push_back({part, row});
  }
  const int count = count_of(sources);
  return pack(std::move(sources), count, segment.encoding);
}

PackedMatrix Packer::gated(const Segment& segment, Share outputs) {
  constexpr int kGates = kPanelOutputs / 2;
  const int first = outputs.first_of(segment.outputs / 2);
  const int count = outputs.size_of(segment.outputs / 2);
  std::vector<Source> sources(2 * round_up(count, kGates));
  for (int row = 0; row < count; ++row) {
    const int place = row / kGates * kPanelOutputs + row % kGates;
    sources[place] = {segment.parts[0], first + row};
    sources[place + kGates] = {segment.parts[1], first + row};
  }
  return pack(std::move(sources), count, segment.encoding);
}

PackedMatrix Packer::pack(std::vector<Source> sources, int outputs, const Encoding& encoding) {
  const int inputs = sources.front().part->weight.columns;
  const WeightFormat format = format_on_gpu(encoding, type_);
  sources.resize(round_up(count_of(sources), kMatrixPadding));
  PackedMatrix matrix{.bias = pack_bias(sources),
                      .order = encoding.order.empty() ? nullptr : upload(encoding.order),
                      .outputs = outputs,
                      .inputs = inputs,
                      .panels = count_of(sources) / kPanelOutputs,
                      .format = format};
  const std::size_t panel_bytes = std::size_t{1} * matrix.groups() * group_bytes(format);
  std::byte* data = take(expected_panels_, matrix.panels * panel_bytes);
  if (!data) data = kept_->allocate_panels(matrix.panels * panel_bytes);
  matrix.data = data;
  std::vector<float> factors(sources.size());
  const int at_once = static_cast<int>(ceil_div(kPieceBytes, panel_bytes));
  for (int first = 0; first < matrix.panels; first += at_once) {
    const int panels = std::min(at_once, matrix.panels - first);
    const auto own = std::span(sources).subspan(first * kPanelOutputs, panels * kPanelOutputs);
    send(data + first * panel_bytes, panels * panel_bytes, [&](std::byte* piece) {
      pool_.run(panels, [&](int panel, int /*thread*/) {
        std::fill_n(piece + panel * panel_bytes, panel_bytes, std::byte{});
        pack_panel(own.subspan(panel * kPanelOutputs, kPanelOutputs), encoding,
                   piece + panel * panel_bytes, &factors[(first + panel) * kPanelOutputs]);
      });
    });
    plan_->advance((own.size() - std::ranges::count(own, nullptr, &Source::part)) * inputs);
  }
  if (format.scales != Scales::kNone) matrix.factors = upload(factors);
  return matrix;
}

void Packer::pack_panel(std::span<const Source> sources, const Encoding& encoding, std::byte* panel,
                        float* factors) const {
  // The outputs [first, end) are consecutive rows of one part, and are read together.
  for (int first = 0, end = 0; first < kPanelOutputs; first = end) {
    const auto [part, row] = sources[first];
    while (end < kPanelOutputs && sources[end].part == part) ++end;
    if (!part) continue;
    if (encoding.format.scales == Scales::kNone) {
      std::vector<float> weights(part->weight.columns);
      for (int output = first; output < end; ++output) {
        part->weight.read_rows_as_floats(row + output - first, 1, weights.data());
        write_halves(weights, type_, output, panel);
      }
      continue;
    }
    int output = first;
    for (const EncodedOutput& encoded : encode(part->weight, encoding, row, end - first)) {
      write_quantised(encoded, encoding, output, panel);
      factors[output++] =
          encoded.factor * (encoding.format.codes == Codes::kFp8 ? kFp8Shrinkage : 1);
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
  return upload(values);
}

const std::byte* Packer::upload_bytes(std::span<const std::byte> bytes) {
  std::byte* to = take(expected_fixed_, bytes.size());
  if (!to) to = kept_->allocate_fixed(bytes.size());
  for (std::size_t done = 0; done < bytes.size(); done += kPieceBytes) {
    const std::size_t size = std::min(kPieceBytes, bytes.size() - done);
    send(to + done, size, [&](std::byte* piece) { std::memcpy(piece, &bytes[done], size); });
  }
  return to;
}

void Packer::send(std::byte* to, std::size_t bytes, const std::function<void(std::byte*)>& fill) {
  plan_->advance(0);
  Staging& staging = staging_[pieces_++ % staging_.size()];
  staging.sent.wait();
  staging.memory.grow_to(bytes);
  fill(staging.memory.data());
  stream_->upload(to, staging.memory.data(), bytes);
  staging.sent.record(*stream_);
}

}  // namespace reasoning_core::cuda
