#include "model/spec.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/numeric.h"
#include "model/json.h"
#include "model/rope.h"

namespace reasoning_core {
namespace {

constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxCount = 1024;  // Of layers and of heads.

enum class Bias { kNever, kConfigured, kQkvOnly };
enum class Sliding { kNever, kLateLayers, kLayersWithoutRope };

// What transformers assumes for a family where config.json is silent.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  int context_length = 32768;
  double rope_theta = 10000;
  int kv_heads = 0;  // 0: as many as heads.
  int head_dim = 0;  // 0: hidden_size / heads.
  bool tied_embeddings = false;
  Bias attention_bias = Bias::kConfigured;
  Bias mlp_bias = Bias::kNever;
  bool qk_norm = false;
  bool skips_rope = false;
  Sliding sliding = Sliding::kNever;
};

constexpr std::array kFamilies{
    Family{.model_type = "llama",
           .architecture = "LlamaForCausalLM",
           .context_length = 2048,
           .mlp_bias = Bias::kConfigured},
    Family{.model_type = "qwen2",
           .architecture = "Qwen2ForCausalLM",
           .kv_heads = 32,
           .attention_bias = Bias::kQkvOnly,
           .sliding = Sliding::kLateLayers},
    Family{.model_type = "qwen3",
           .architecture = "Qwen3ForCausalLM",
           .kv_heads = 32,
           .head_dim = 128,
           .qk_norm = true,
           .sliding = Sliding::kLateLayers},
    Family{.model_type = "smollm3",
           .architecture = "SmolLM3ForCausalLM",
           .rope_theta = 2000000,
           .kv_heads = 4,
           .tied_embeddings = true,
           .mlp_bias = Bias::kConfigured,
           .skips_rope = true,
           .sliding = Sliding::kLayersWithoutRope},
};

const Family& find_family(const Fields& config) {
  const Json& listed = config.array("architectures");
  const std::string architecture =
      !listed.empty() && listed[0].is_string() ? listed[0].get<std::string>() : "";
  const std::string model_type = config.text("model_type").value_or("");
  std::string supported;
  for (const Family& family : kFamilies) {
    if ((architecture.empty() || architecture == family.architecture) &&
        (model_type == family.model_type || (model_type.empty() && !architecture.empty()))) {
      return family;
    }
    supported += concat(supported.empty() ? "" : ", ", family.architecture);
  }
  fail(ErrorCode::kModel, config.source(), ": the architecture \"", architecture,
       "\" (model_type \"", model_type, "\") is not supported. Supported: ", supported, ".");
}

void refuse_unsupported(const Fields& config) {
  if (config.find("quantization_config") || config.find("quantization")) {
    fail(ErrorCode::kModel, config.source(), ": the quantisation \"",
         config.object("quantization_config").text("quant_method").value_or("unnamed"),
         "\" is not supported. Use the model's bf16, f16 or f32 checkpoint.");
  }
  const std::string activation = config.text("hidden_act").value_or("silu");
  if (activation != "silu" && activation != "swish") {
    fail(ErrorCode::kModel, config.source(), ": the activation \"", activation,
         "\" is not supported, only silu");
  }
}

void read_sizes(const Fields& config, const Family& family, ModelSpec& spec) {
  const auto size = [&](const std::string& key, int high) {
    return config.required(config.integer(key, 1, high), key);
  };
  spec.vocab_size = size("vocab_size", kMaxVocabulary);
  spec.hidden_size = size("hidden_size", kMaxWidth);
  spec.mlp_size = size("intermediate_size", kMaxWidth);
  spec.layers = size("num_hidden_layers", kMaxCount);
  spec.heads = size("num_attention_heads", kMaxCount);
  // A null here means "as many as heads" even where the family's default is another number.
  const bool family_decides = family.kv_heads > 0 && !config.has_key("num_key_value_heads");
  spec.kv_heads = config.integer("num_key_value_heads", 1, kMaxCount)
                      .value_or(family_decides ? family.kv_heads : spec.heads);
  spec.head_dim =
      config.integer("head_dim", 2, kMaxHeadDim)
          .value_or(family.head_dim > 0 ? family.head_dim : spec.hidden_size / spec.heads);
  if (spec.heads % spec.kv_heads != 0) {
    fail(ErrorCode::kModel, config.source(), ": num_attention_heads (", spec.heads,
         ") must be a multiple of num_key_value_heads (", spec.kv_heads, ")");
  }
  if (spec.head_dim < 2 || spec.head_dim > kMaxHeadDim || spec.head_dim % 2 != 0) {
    config.reject("head_dim", concat("even and at most ", kMaxHeadDim), spec.head_dim);
  }
}

std::vector<bool> read_rope_layers(const Fields& config, const Family& family, int layers) {
  std::vector<bool> has_rope(layers, true);
  if (!family.skips_rope) return has_rope;
  const Json& listed = config.array("no_rope_layers");  // Despite the name, 1 means RoPE.
  if (!listed.empty() && count_of(listed) < layers) {
    config.reject("no_rope_layers", "a list with an entry for each layer", listed);
  }
  const int interval = config.integer("no_rope_layer_interval", 1, kMaxWidth).value_or(4);
  for (int layer = 0; layer < layers; ++layer) {
    has_rope[layer] = listed.empty()
                          ? (layer + 1) % interval != 0
                          : config.as_integer(listed[layer], "no_rope_layers", 0, 1) == 1;
  }
  return has_rope;
}

bool has_sliding_layer(const Fields& config, const Family& family, const ModelSpec& spec) {
  const Json& types = config.array("layer_types");
  if (!types.empty()) {
    return std::ranges::any_of(types, [](const Json& type) {
      return !type.is_string() || type.get_ref<const std::string&>() != "full_attention";
    });
  }
  if (family.sliding == Sliding::kLateLayers) {
    return config.integer("max_window_layers", 0, kMaxWidth).value_or(28) < spec.layers;
  }
  return std::ranges::count(spec.layer_has_rope, false) > 0;
}

void refuse_sliding_window(const Fields& config, const Family& family, const ModelSpec& spec) {
  if (family.sliding == Sliding::kNever || !config.flag("use_sliding_window").value_or(false)) {
    return;
  }
  const bool by_default =
      family.sliding == Sliding::kLateLayers && !config.has_key("sliding_window");
  const double window =
      config.number("sliding_window").value_or(by_default ? 4096 : spec.context_length);
  if (window < spec.context_length && has_sliding_layer(config, family, spec)) {
    fail(ErrorCode::kModel, config.source(), ": sliding-window attention is not supported ",
         "(use_sliding_window is true, with a sliding_window of ", window, ")");
  }
}

}  // namespace

ModelSpec read_model_spec(const std::filesystem::path& config_path) {
  const Json json = read_json(config_path);
  return read_model_spec(Fields(json, config_path.string()));
}

ModelSpec read_model_spec(const Fields& config) {
  const Family& family = find_family(config);
  refuse_unsupported(config);

  ModelSpec spec;
  spec.architecture = family.architecture;
  read_sizes(config, family, spec);
  spec.norm_epsilon = static_cast<float>(config.number("rms_norm_eps").value_or(1e-6));
  if (spec.norm_epsilon < 0) config.reject("rms_norm_eps", "at least 0", spec.norm_epsilon);
  spec.tied_embeddings = config.flag("tie_word_embeddings").value_or(family.tied_embeddings);
  spec.output_bias =
      family.attention_bias == Bias::kConfigured && config.flag("attention_bias").value_or(false);
  spec.qkv_bias = spec.output_bias || family.attention_bias == Bias::kQkvOnly;
  spec.mlp_bias = family.mlp_bias == Bias::kConfigured && config.flag("mlp_bias").value_or(false);
  spec.qk_norm = family.qk_norm;
  spec.context_length =
      config.integer("max_position_embeddings", 1, kMaxContext).value_or(family.context_length);
  read_rope(config, family.rope_theta, spec);
  spec.layer_has_rope = read_rope_layers(config, family, spec.layers);
  refuse_sliding_window(config, family, spec);
  return spec;
}

}  // namespace reasoning_core
