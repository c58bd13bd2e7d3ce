#include "model/quantisation.h"

#include <algorithm>
#include <cctype>

#include "model/json.h"

namespace reasoning_core {
namespace {

constexpr int kLargestBlock = 1 << 20;

[[noreturn]] void refuse_scheme(const Fields& config, const std::string& what) {
  fail(ErrorCode::kModel, config.source(), ": the quantisation ", what,
       " is not supported. Supported: FP8, compressed-tensors W4A16 and W8A16, AWQ, GPTQ in 4 or 8 "
       "bits, MXFP4 and NVFP4. The model's 16-bit checkpoint also loads, and weights=\"int4\" or "
       "\"int8\" makes it smaller.");
}

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

// Kernels take inputs in groups of 32, and only NVFP4 has a scale for fewer.
Scheme checked_scheme(const Fields& config, const Scheme& scheme) {
  const int size = scheme.block_inputs;
  const bool fits = scheme.codes == CodeType::kFp4 ? size == 16 || size == 32 : size % 32 == 0;
  if (!fits) refuse_scheme(config, concat(name_of(scheme.codes), " in groups of ", size));
  return scheme;
}

int read_group_size(const Fields& config, int usual) {
  return std::max(Scheme::kWhole, config.integer("group_size", -1, kLargestBlock).value_or(usual));
}

Scheme read_blocks(const Fields& config, const std::string& key, Scheme scheme) {
  const Json& sizes = config.array(key);
  if (sizes.size() != 2) config.reject(key, "two sizes", sizes);
  scheme.block_outputs = config.as_integer(sizes[0], key, 1, kLargestBlock);
  scheme.block_inputs = config.as_integer(sizes[1], key, 1, kLargestBlock);
  return scheme;
}

constexpr Scheme kFp8ForTensor{.codes = CodeType::kFp8, .block_outputs = Scheme::kWhole};
constexpr Scheme kFp8ForChannel{.codes = CodeType::kFp8};
constexpr Scheme kNvfp4{.codes = CodeType::kFp4, .block_inputs = 16};

Quantisation read_fp8(const Fields& config) {
  const std::string type = config.text("fmt").value_or("e4m3");
  if (type != "e4m3" && type != "e4m3fn" && type != "float8_e4m3fn")
    refuse_scheme(config, concat(R"("fp8" of the type ")", type, '"'));
  if (!config.find("weight_block_size")) return {.schemes = {kFp8ForTensor, kFp8ForChannel}};
  return {.schemes = {
              checked_scheme(config, read_blocks(config, "weight_block_size", kFp8ForChannel))}};
}

// The engine rounds activations in its own way, so it ignores how FP8 and FP4 ask for theirs.
CodeType read_group_codes(const Fields& group) {
  const Fields weights = group.object("weights");
  const int bits = weights.integer("num_bits", 1, 64).value_or(8);
  const std::string type = lower_case(weights.text("type").value_or("int"));
  const int input_bits = group.object("input_activations").integer("num_bits", 1, 64).value_or(16);
  if (type == "float" && (bits == 4 || bits == 8))
    return bits == 4 ? CodeType::kFp4 : CodeType::kFp8;
  if (type == "int" && (bits == 4 || bits == 8) && input_bits == 16)
    return bits == 4 ? CodeType::kInt4 : CodeType::kInt8;
  refuse_scheme(group, concat("W", bits, "A", input_bits, " of the type \"", type, '"'));
}

Scheme read_config_group(const Fields& group) {
  const Fields weights = group.object("weights");
  Scheme scheme{.codes = read_group_codes(group),
                .block_inputs = read_group_size(weights, Scheme::kWhole),
                .has_zeros = !weights.flag("symmetric").value_or(true)};
  const Json* order = weights.find("actorder");
  scheme.reordered = order && (*order == true || *order == "group" || *order == "dynamic");
  const std::string strategy =
      weights.text("strategy").value_or(weights.find("group_size") ? "group" : "tensor");
  if (strategy == "block") {
    scheme = read_blocks(weights, "block_structure", scheme);
  } else if (strategy == "tensor") {
    scheme.block_outputs = Scheme::kWhole;
  } else if (strategy != "channel" && strategy != "group" && strategy != "tensor_group") {
    refuse_scheme(weights, concat("strategy \"", strategy, '"'));
  }
  const bool of_floats = scheme.codes == CodeType::kFp4 || scheme.codes == CodeType::kFp8;
  if (scheme.has_zeros && (of_floats || scheme.block_outputs != 1))
    refuse_scheme(weights, concat("asymmetric ", name_of(scheme.codes), " by ", strategy));
  return checked_scheme(weights, scheme);
}

void check_stored_format(const Fields& config) {
  constexpr std::string_view kFormats[] = {
      "dense",         "pack-quantized",       "float-quantized",      "naive-quantized",
      "int-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"};
  const std::string format = config.text("format").value_or("dense");
  if (std::ranges::count(kFormats, format) == 0)
    refuse_scheme(config, concat("format \"", format, '"'));
}

Quantisation read_compressed_tensors(const Fields& config) {
  check_stored_format(config);
  // Transforms rotate the activations as the model runs, so the weights are wrong without them.
  if (!config.object("transform_config").json().empty())
    refuse_scheme(config, "with a \"transform_config\"");
  const std::string sparsity = config.object("sparsity_config").text("format").value_or("dense");
  if (sparsity != "dense") refuse_scheme(config, concat("with the sparsity \"", sparsity, '"'));
  Quantisation quantisation;
  const Fields groups = config.object("config_groups");
  for (const auto& [name, entry] : groups.json().items()) {
    const Fields group = groups.object(name);
    check_stored_format(group);
    if (group.find("weights")) quantisation.schemes.push_back(read_config_group(group));
  }
  return quantisation;
}

// The other algorithms scale the activations first, or pack their weights in other ways.
Quantisation read_modelopt(const Fields& config) {
  const auto check = [&](const Fields& own) {
    const std::string name = own.text("quant_algo").value_or("MIXED_PRECISION");
    constexpr std::string_view kAlgorithms[] = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4",
                                                "W4A16_NVFP4", "MIXED_PRECISION"};
    if (std::ranges::count(kAlgorithms, name) == 0)
      refuse_scheme(own, concat(R"("modelopt" with the algorithm ")", name, '"'));
  };
  check(config);
  const Fields layers = config.object("quantized_layers");
  for (const auto& [name, entry] : layers.json().items()) check(layers.object(name));
  return {.schemes = {kFp8ForTensor, kFp8ForChannel, kNvfp4}};
}

Quantisation read_awq(const Fields& config) {
  const int bits = config.integer("bits", 1, 64).value_or(4);
  if (bits != 4) refuse_scheme(config, concat("\"awq\" in ", bits, " bits"));
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    const std::string packing = lower_case(config.text(key).value_or("gemm"));
    if (packing != "gemm") refuse_scheme(config, concat(R"("awq" packed as ")", packing, '"'));
  }
  if (config.text("backend") == "llm-awq") refuse_scheme(config, R"("awq" packed by "llm-awq")");
  const Scheme scheme{.block_inputs = read_group_size(config, 128), .has_zeros = true};
  return {.layout = Quantisation::Layout::kAwq, .schemes = {checked_scheme(config, scheme)}};
}

Quantisation read_gptq(const Fields& config) {
  const std::string packing =
      lower_case(config.text("checkpoint_format").value_or(config.text("format").value_or("gptq")));
  if (packing != "gptq" && packing != "gptq_v2")
    refuse_scheme(config, concat(R"("gptq" packed as ")", packing, '"'));
  if (config.flag("is_marlin_format") == true)
    refuse_scheme(config, R"("gptq" packed as "marlin")");
  Quantisation quantisation{.layout = Quantisation::Layout::kGptq,
                            .schemes = {},
                            .zero_offset = packing == "gptq" ? 1 : 0};
  const auto add_scheme = [&](const Fields& own) {
    const bool reordered = own.flag("desc_act").value_or(config.flag("desc_act") == true) &&
                           config.flag("static_groups") != true;
    const int bits = own.integer("bits", 1, 64).value_or(config.integer("bits", 1, 64).value_or(4));
    if (bits != 4 && bits != 8) refuse_scheme(own, concat("\"gptq\" in ", bits, " bits"));
    quantisation.schemes.push_back(
        checked_scheme(own, {.codes = bits == 4 ? CodeType::kInt4 : CodeType::kInt8,
                             .block_inputs = read_group_size(own, read_group_size(config, 128)),
                             .has_zeros = true,
                             .reordered = reordered}));
  };
  add_scheme(config);
  // These are exceptions for some of the matrices.
  const Fields exceptions = config.object("dynamic");
  for (const auto& [pattern, entry] : exceptions.json().items()) {
    if (entry.is_object()) add_scheme(exceptions.object(pattern));
  }
  return quantisation;
}

}  // namespace

std::optional<Quantisation> read_quantisation(const Fields& config) {
  if (config.find("quantization")) refuse_scheme(config, "of MLX, in \"quantization\",");
  if (!config.find("quantization_config")) return std::nullopt;
  const Fields own = config.object("quantization_config");
  const std::string method = own.text("quant_method").value_or("unnamed");
  if (method == "fp8" || method == "fbgemm_fp8") return read_fp8(own);
  if (method == "compressed-tensors") return read_compressed_tensors(own);
  if (method == "modelopt") return read_modelopt(own);
  if (method == "awq") return read_awq(own);
  if (method == "gptq") return read_gptq(own);
  if (method == "mxfp4")
    return Quantisation{.schemes = {{.codes = CodeType::kFp4, .block_inputs = 32}}};
  refuse_scheme(config, concat('"', method, '"'));
}

std::string name_of(CodeType codes) {
  constexpr const char* kNames[] = {"int4", "int8", "FP4", "FP8"};
  return kNames[static_cast<int>(codes)];
}

}  // namespace reasoning_core
