#include "model/quantised_reader.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <mutex>
#include <numeric>
#include <optional>

#include "base/fail.h"
#include "base/numeric.h"

namespace reasoning_core {

// AWQ and GPTQ store a matrix transposed, so one output is spread over all of each tensor. This
// keeps the last few tensors in memory, which are enough for a gate and its up projection.
class WholeTensors {
 public:
  using Bytes = std::shared_ptr<const std::vector<std::uint8_t>>;

  Bytes get(const StoredTensor& tensor) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [label, bytes] : kept_) {
      if (label == tensor.label) return bytes;
    }
    if (kept_.size() == kMostKept) kept_.pop_front();
    auto bytes = std::make_shared<const std::vector<std::uint8_t>>(tensor.elements<std::uint8_t>());
    return kept_.emplace_back(tensor.label, std::move(bytes)).second;
  }

 private:
  static constexpr std::size_t kMostKept = 6;
  std::mutex mutex_;
  std::deque<std::pair<std::string, Bytes>> kept_;
};

namespace {

using Layout = Quantisation::Layout;

// This is the matrix that is being looked for.
struct Wanted {
  const StoredTensors* tensors;
  const Quantisation* quantisation;
  std::string stem;
  int outputs, inputs;

  bool has(const char* suffix) const { return tensors->contains(stem + suffix); }
  StoredTensor get(const char* suffix) const { return tensors->get(stem + suffix); }
};

int bits_of(CodeType codes) { return codes == CodeType::kInt4 || codes == CodeType::kFp4 ? 4 : 8; }
int words_for(int codes, int bits) { return ceil_div(codes, 32 / bits); }

// Returns one of a sequence of codes that fill bytes from their low bits up.
std::uint8_t code_at(const std::uint8_t* bytes, std::size_t index, int bits) {
  return bits == 8 ? bytes[index] : bytes[index / 2] >> (index % 2 * 4) & 15;
}

// Converts `count` scales, which are `stride` elements apart. A plain byte is an exponent, as in
// MXFP4.
void convert_scales(const StoredTensor& tensor, const std::uint8_t* bytes, std::size_t stride,
                    int count, float* out) {
  const std::size_t step = stride * element_bytes(tensor.type);
  const auto convert = [&](auto element, const auto& to_float) {
    for (int i = 0; i < count; ++i) {
      std::memcpy(&element, bytes + i * step, sizeof element);
      out[i] = to_float(element);
      if (!std::isfinite(out[i])) tensor.reject("is damaged: it has a scale that is not finite");
    }
  };
  if (tensor.type == "F32") {
    convert(float{}, std::identity());
  } else if (tensor.type == "BF16" || tensor.type == "F16") {
    convert(std::uint16_t{}, tensor.type == "F16" ? f16_to_float : bf16_to_float);
  } else if (tensor.type == "F8_E4M3") {
    convert(std::uint8_t{}, fp8_to_float);
  } else {
    convert(std::uint8_t{}, [](int exponent) { return std::ldexp(1.0F, exponent - 127); });
  }
}

// Returns the config's scheme that gives so many blocks of outputs and of inputs, with its sizes
// made definite.
Scheme find_scheme(const Wanted& wanted, CodeType codes, const StoredTensor& scales,
                   std::int64_t output_blocks, std::int64_t input_blocks) {
  const auto definite = [](int size, int whole) {
    return size == Scheme::kWhole ? whole : std::min(size, whole);
  };
  std::optional<Scheme> found;
  for (Scheme scheme : wanted.quantisation->schemes) {
    scheme.block_outputs = definite(scheme.block_outputs, wanted.outputs);
    scheme.block_inputs = definite(scheme.block_inputs, wanted.inputs);
    if (scheme.codes != codes || ceil_div(wanted.outputs, scheme.block_outputs) != output_blocks ||
        ceil_div(wanted.inputs, scheme.block_inputs) != input_blocks) {
      continue;
    }
    if (found) {
      if (found->block_outputs != scheme.block_outputs ||
          found->block_inputs != scheme.block_inputs)
        scales.reject("has a shape that fits two of config.json's block sizes");
      scheme.has_zeros = scheme.has_zeros && found->has_zeros;
      scheme.reordered = scheme.reordered && found->reordered;
    }
    found = scheme;
  }
  if (found) return *found;
  scales.reject(concat("has the shape ", format_shape(scales.shape), ", which fits no ",
                       name_of(codes), " scheme in config.json for a matrix of ", wanted.outputs,
                       " by ", wanted.inputs));
}

// Returns the order that brings each group's inputs together, or nothing if they are together.
std::vector<int> read_order(const StoredTensor& tensor, int inputs, int group) {
  const auto groups = tensor.of_type({"I32"}).of_shape({inputs}).elements<std::int32_t>();
  std::vector<int> order(inputs);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int input) { return std::pair(groups[input], input); });
  for (int i = 0; i < inputs; ++i) {
    if (groups[order[i]] != i / group)
      tensor.reject(concat("is damaged: it does not put the inputs in groups of ", group));
  }
  if (std::ranges::is_sorted(order)) order.clear();
  return order;
}

// Adds a tensor to those that the fingerprint covers.
StoredTensor keep(QuantisedMatrix& matrix, const StoredTensor& tensor) {
  matrix.stored.emplace_back(tensor.bytes, tensor.read);
  return tensor;
}

// compressed-tensors, FP8 and ModelOpt store each output's codes together.
struct RowByRow {
  int inputs;
  Scheme scheme;
  StoredTensor codes, scales;
  // These are packed along the outputs: [word of outputs][group].
  std::optional<StoredTensor> zeros;
  std::vector<int> order;

  QuantisedRows operator()(int first, int count) const {
    QuantisedRows rows{read_codes(first, count), {}, {}};
    const int groups = ceil_div(inputs, scheme.block_inputs);
    const int bits = bits_of(scheme.codes);
    const std::size_t width = groups * element_bytes(scales.type);
    rows.scales.resize(std::size_t{1} * count * groups);
    for (int row = first; row < first + count; ++row) {
      const auto bytes = scales.elements<std::uint8_t>(row / scheme.block_outputs * width, width);
      convert_scales(scales, bytes.data(), 1, groups, &rows.scales[(row - first) * groups]);
      if (!zeros) continue;
      const std::size_t word_row = row / (32 / bits);
      for (const std::uint32_t word : zeros->elements<std::uint32_t>(word_row * groups, groups))
        rows.zeros.push_back(word >> (row * bits % 32) & ((1 << bits) - 1));
    }
    return rows;
  }

  std::vector<std::uint8_t> read_codes(int first, int count) const {
    const std::size_t width = codes.bytes / codes.shape[0];
    const int bits = bits_of(scheme.codes);
    const auto bytes = codes.elements<std::uint8_t>(first * width, count * width);
    const auto is_nan = [](std::uint8_t code) { return (code & 0x7f) == 0x7f; };
    if (scheme.codes == CodeType::kFp8 && std::ranges::count_if(bytes, is_nan) > 0)
      codes.reject("is damaged: it has a weight that is not a number");
    std::vector<std::uint8_t> unpacked(std::size_t{1} * count * inputs);
    for (std::size_t row = 0; row < std::size_t{1} * count; ++row) {
      for (int i = 0; i < inputs; ++i)
        unpacked[row * inputs + i] =
            code_at(&bytes[row * width], order.empty() ? i : order[i], bits);
    }
    return unpacked;
  }
};

// Integers are packed in 32-bit words, and FP4 in bytes.
CodeType find_code_type(const Wanted& wanted, const StoredTensor& codes) {
  codes.of_type({"I32", "U8", "F8_E4M3"});
  if (codes.type != "I32") {
    const bool fp4 = codes.type == "U8";
    codes.of_shape({wanted.outputs, fp4 ? ceil_div(wanted.inputs, 2) : wanted.inputs});
    return fp4 ? CodeType::kFp4 : CodeType::kFp8;
  }
  const auto declared = [&](CodeType type) {
    return std::ranges::count(wanted.quantisation->schemes, type, &Scheme::codes) > 0;
  };
  const bool wide = codes.shape.size() == 2 && codes.shape[1] == words_for(wanted.inputs, 8);
  const bool int8 = declared(CodeType::kInt8) && (wide || !declared(CodeType::kInt4));
  codes.of_shape({wanted.outputs, words_for(wanted.inputs, int8 ? 8 : 4)});
  return int8 ? CodeType::kInt8 : CodeType::kInt4;
}

// compressed-tensors divides NVFP4's scales by its overall scale, and ModelOpt multiplies them.
float read_nvfp4_factor(const Wanted& wanted, QuantisedMatrix& matrix) {
  const bool divides = wanted.has(".weight_packed");
  const StoredTensor tensor = wanted.get(divides ? ".weight_global_scale" : ".weight_scale_2");
  if (keep(matrix, tensor).of_type({"F32", "BF16", "F16"}).bytes != element_bytes(tensor.type))
    tensor.of_shape({1});
  float scale = 0;
  convert_scales(tensor, tensor.elements<std::uint8_t>().data(), 1, 1, &scale);
  const float factor = divides ? 1 / scale : scale;
  if (!std::isfinite(factor)) tensor.reject("is damaged: it is zero");
  return factor;
}

QuantisedMatrix find_row_by_row(const Wanted& wanted) {
  QuantisedMatrix matrix;
  const bool packed = wanted.has(".weight_packed") ||
                      (!wanted.has(".weight") &&
                       (wanted.has(".weight_shape") || wanted.has(".weight_global_scale")));
  const StoredTensor codes = wanted.get(packed ? ".weight_packed" : ".weight");
  matrix.codes = find_code_type(wanted, keep(matrix, codes));
  // Despite its name, "weight_scale_inv" multiplies too.
  const StoredTensor scales =
      wanted.get(wanted.has(".weight_scale_inv") ? ".weight_scale_inv" : ".weight_scale");
  keep(matrix, scales).of_type({"F32", "BF16", "F16", "F8_E4M3", "F8_E8M0", "U8"});
  std::vector<std::int64_t> blocks = scales.shape;
  if (blocks.size() > 2) blocks.assign(2, -1);
  blocks.resize(2, 1);
  const Scheme scheme = find_scheme(wanted, matrix.codes, scales, blocks[0], blocks[1]);
  RowByRow rows{wanted.inputs, scheme, codes, scales, std::nullopt, {}};
  matrix.group = scheme.block_inputs;
  if (matrix.codes == CodeType::kFp4) {
    const bool nvfp4 = matrix.group <= 16;
    if (nvfp4) matrix.factor = read_nvfp4_factor(wanted, matrix);
    nvfp4 ? scales.of_type({"F8_E4M3"}) : scales.of_type({"U8", "F8_E8M0"});
  } else if (matrix.codes != CodeType::kFp8) {
    scales.of_type({"F32", "BF16", "F16"});
    // A symmetric checkpoint may have kept zeros that are not packed, and mean nothing.
    matrix.has_zeros = scheme.has_zeros || (wanted.has(".weight_zero_point") &&
                                            wanted.get(".weight_zero_point").type == "I32");
  }
  if (matrix.has_zeros) {
    rows.zeros = keep(matrix, wanted.get(".weight_zero_point"))
                     .of_type({"I32"})
                     .of_shape({words_for(wanted.outputs, bits_of(matrix.codes)), blocks[1]});
  }
  if (codes.type == "I32" && (wanted.has(".weight_g_idx") || (scheme.reordered && blocks[1] > 1))) {
    matrix.order = rows.order =
        read_order(keep(matrix, wanted.get(".weight_g_idx")), wanted.inputs, matrix.group);
  }
  matrix.settings = {scheme.block_outputs, packed ? 1 : 0};
  matrix.read = std::move(rows);
  return matrix;
}

// AWQ and GPTQ store each input's codes together. The scales are [group][output], and the zeros
// are packed along the outputs. AWQ packs its codes in that way too, and GPTQ along the inputs.
struct Transposed {
  std::shared_ptr<WholeTensors> memory;
  Layout layout;
  int outputs, inputs, bits, zero_offset;
  StoredTensor codes, scales, zeros;
  std::vector<int> order{};

  // Each of AWQ's words has its even outputs first, and then its odd ones.
  std::size_t place_of_output(int output) const {
    return layout == Layout::kAwq ? output / 8 * 8 + output % 8 / 2 + output % 2 * 4 : output;
  }

  std::vector<std::uint8_t> read_zeros(const std::vector<std::uint8_t>& bytes, int first,
                                       int count) const {
    std::vector<std::uint8_t> unpacked;
    for (int output = first; output < first + count; ++output) {
      for (std::size_t at = 0; at < bytes.size(); at += 4 * zeros.shape[1]) {
        const int zero = code_at(&bytes[at], place_of_output(output), bits) + zero_offset;
        unpacked.push_back(zero & ((1 << bits) - 1));
      }
    }
    return unpacked;
  }

  QuantisedRows operator()(int first, int count) const {
    const auto groups = static_cast<int>(scales.shape[0]);
    QuantisedRows rows{std::vector<std::uint8_t>(std::size_t{1} * count * inputs),
                       std::vector<float>(std::size_t{1} * count * groups),
                       read_zeros(*memory->get(zeros), first, count)};
    const WholeTensors::Bytes all_scales = memory->get(scales);
    std::vector<std::size_t> places(count);
    const int in_word = 32 / bits;
    for (int row = 0; row < count; ++row) {
      convert_scales(scales, &(*all_scales)[(first + row) * element_bytes(scales.type)], outputs,
                     groups, &rows.scales[row * groups]);
      places[row] = layout == Layout::kAwq ? place_of_output(first + row) : (first + row) * in_word;
    }
    const WholeTensors::Bytes all_codes = memory->get(codes);
    const std::size_t row_codes = codes.shape[1] * in_word;
    for (int i = 0; i < inputs; ++i) {
      const int input = order.empty() ? i : order[i];
      const std::size_t start = layout == Layout::kAwq
                                    ? input * row_codes
                                    : input / in_word * row_codes + input % in_word;
      for (int row = 0; row < count; ++row)
        rows.codes[std::size_t{1} * row * inputs + i] =
            code_at(all_codes->data(), start + places[row], bits);
    }
    return rows;
  }
};

QuantisedMatrix find_transposed(const Wanted& wanted, const std::shared_ptr<WholeTensors>& memory) {
  const Quantisation& quantisation = *wanted.quantisation;
  const auto [outputs, inputs] = std::pair(wanted.outputs, wanted.inputs);
  QuantisedMatrix matrix;
  const StoredTensor codes = keep(matrix, wanted.get(".qweight")).of_type({"I32"});
  const bool is_awq = quantisation.layout == Layout::kAwq;
  const bool int8 = !is_awq && !codes.shape.empty() && codes.shape[0] == words_for(inputs, 8);
  const int bits = int8 ? 8 : 4;
  is_awq ? codes.of_shape({inputs, words_for(outputs, bits)})
         : codes.of_shape({words_for(inputs, bits), outputs});
  matrix.codes = int8 ? CodeType::kInt8 : CodeType::kInt4;
  const StoredTensor scales = keep(matrix, wanted.get(".scales")).of_type({"F16", "BF16", "F32"});
  if (scales.shape.size() != 2) scales.reject("must have two dimensions");
  const Scheme scheme = find_scheme(wanted, matrix.codes, scales, scales.shape[1], scales.shape[0]);
  matrix.group = scheme.block_inputs;
  const StoredTensor zeros = keep(matrix, wanted.get(".qzeros"))
                                 .of_type({"I32"})
                                 .of_shape({scales.shape[0], words_for(outputs, bits)});
  Transposed rows{memory, quantisation.layout,      outputs, inputs,
                  bits,   quantisation.zero_offset, codes,   scales,
                  zeros};
  if (wanted.has(".g_idx") || (scheme.reordered && scales.shape[0] > 1))
    matrix.order = rows.order =
        read_order(keep(matrix, wanted.get(".g_idx")), inputs, matrix.group);
  // A symmetric checkpoint stores its zeros too, and they need not be kept.
  matrix.has_zeros =
      std::ranges::any_of(rows.read_zeros(zeros.elements<std::uint8_t>(), 0, outputs),
                          [&](int zero) { return zero != 1 << (bits - 1); });
  matrix.settings = {static_cast<int>(quantisation.layout), quantisation.zero_offset};
  matrix.read = std::move(rows);
  return matrix;
}

}  // namespace

QuantisedReader::QuantisedReader(Quantisation quantisation)
    : quantisation_(std::move(quantisation)), whole_tensors_(std::make_shared<WholeTensors>()) {}

std::optional<StoredTensor> sign_of_quantisation(const StoredTensors& tensors,
                                                 const std::string& stem) {
  for (const char* suffix :
       {".qweight", ".scales", ".weight_packed", ".weight_scale", ".weight_scale_inv"}) {
    if (tensors.contains(stem + suffix)) return tensors.get(stem + suffix);
  }
  if (!tensors.contains(stem + ".weight")) return std::nullopt;
  StoredTensor weight = tensors.get(stem + ".weight");
  if (element_bytes(weight.type) != 1) return std::nullopt;
  return weight;
}

QuantisedMatrix QuantisedReader::find(const StoredTensors& tensors, const std::string& stem,
                                      int outputs, int inputs) const {
  const Wanted wanted{&tensors, &quantisation_, stem, outputs, inputs};
  // ModelOpt's AWQ and SmoothQuant multiply the activations by this, and are wrong without it.
  if (wanted.has(".pre_quant_scale"))
    wanted.get(".pre_quant_scale").reject("scales the activations, which is not supported");
  return quantisation_.layout == Layout::kCompressedTensors
             ? find_row_by_row(wanted)
             : find_transposed(wanted, whole_tensors_);
}

}  // namespace reasoning_core
