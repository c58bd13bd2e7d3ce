// In Nemotron-H and Nemotron 3, each layer has a single part: Mamba2, attention, an MLP or experts.
// The networks use the squared ReLU. Attention has no RoPE, although the config names a theta.
#include <map>

#include "model/expert_config.h"
#include "model/family.h"
#include "model/llama_config.h"
#include "model/renamed_tensors.h"

namespace reasoning_core::families::nemotron_h {
namespace {

// Returns a letter for each layer, as "hybrid_override_pattern" has them.
std::string read_pattern(const Fields& config) {
  const std::map<std::string, char> letters{
      {"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
      {"attention", '*'},        {"moe", 'E'},   {"mlp", '-'}};
  std::string pattern;
  for (const Json& type : config.array("layers_block_type")) {
    const auto found = type.is_string() ? letters.find(type.get<std::string>()) : letters.end();
    if (found == letters.end())
      config.reject("layers_block_type", "linear_attention, full_attention, moe or mlp", type);
    pattern += found->second;
  }
  const std::string key = "hybrid_override_pattern";
  if (pattern.empty()) pattern = config.required(config.text(key), key);
  if (pattern.empty() || pattern.size() > kMaxLayersOrHeads ||
      pattern.find_first_not_of("M*E-") != std::string::npos)
    config.reject(key, concat("1 to ", kMaxLayersOrHeads, " of the letters M, *, E and -"),
                  pattern);
  return pattern;
}

// transformers writes an infinite limit as an object.
void read_step_limits(const Fields& config, RecurrentSpec& spec) {
  const std::string key = config.find("mamba_dt_limit") ? "mamba_dt_limit" : "time_step_limit";
  const Json& limits = config.array(key);
  if (limits.empty()) return;
  const bool unbounded = limits.back() == Json{{"__float__", "Infinity"}};
  if (limits.size() != 2 || !limits[0].is_number() || !(unbounded || limits[1].is_number()) ||
      (!unbounded && limits[1] < limits[0]))
    config.reject(key, "a lower and an upper limit", limits);
  spec.least_step = limits[0].get<float>();
  if (!unbounded) spec.largest_step = limits[1].get<float>();
}

// Early configs have other names for some keys.
RecurrentSpec read_mamba(const Fields& config) {
  config.require_if_given("mamba_hidden_act", "silu");
  const auto size = [&](const char* early_key, const char* key, int most, int usual) {
    return config.integer(early_key, 1, most)
        .value_or(config.integer(key, 1, most).value_or(usual));
  };
  RecurrentSpec spec{
      .kind = RecurrentSpec::Kind::kMamba2,
      .key_heads = size("mamba_n_groups", "n_groups", kMaxLayersOrHeads, 8),
      .value_heads = config.integer("mamba_num_heads", 1, kMaxLayersOrHeads).value_or(128),
      .key_dim = config.integer("ssm_state_size", 1, kMaxRecurrentDim).value_or(128),
      .value_dim = config.integer("mamba_head_dim", 1, kMaxRecurrentDim).value_or(64),
      .taps = size("mamba_d_conv", "conv_kernel", kMaxConvolutionTaps, 4),
      .convolution_bias =
          config.flag("mamba_conv_bias").value_or(config.flag("use_conv_bias").value_or(true)),
      .projection_bias = config.flag("use_bias").value_or(false)};
  if (spec.value_heads % spec.key_heads != 0)
    config.reject("mamba_num_heads", "a multiple of n_groups", spec.value_heads);
  read_step_limits(config, spec);
  return spec;
}

ExpertsSpec read_experts(const Fields& config) {
  if (const Json* size = config.find("moe_latent_size"))
    config.reject("moe_latent_size", "null, since experts in a latent space are not supported",
                  *size);
  config.require_if_given("mlp_bias", false);
  ExpertsSpec experts =
      read_deepseek_experts(config, {.routing = {.experts = 8, .chosen = 2}, .size = 7688});
  experts.shared_size =
      config.integer("moe_shared_expert_intermediate_size", 1, kMaxWidth).value_or(7688);
  experts.activation = kSquaredRelu;
  return experts;
}

ModelSpec read_spec(const Fields& config) {
  config.require_if_given("mlp_hidden_act", "relu2");
  const std::string pattern = read_pattern(config);
  const LlamaLike family{.context_length = 4096,
                         .layers = static_cast<int>(pattern.size()),
                         .kv_heads = 8,
                         .head_dim = 128,
                         .norm_epsilon_key = "layer_norm_epsilon",
                         .norm_epsilon = 1e-5,
                         .mlp_bias = config.flag("mlp_bias").value_or(false)};
  ModelSpec spec = read_without_mixers(config, family);
  for (int index = 0; index < spec.layer_count(); ++index) {
    LayerSpec& layer = spec.layers[index];
    layer.mlp()->activation = kSquaredRelu;
    if (pattern[index] == 'M') layer = {read_mamba(config), Absent{}};
    if (pattern[index] == '*') layer = {read_attention(config, family, spec.hidden_size), Absent{}};
    if (pattern[index] == 'E') layer.feed_forward = read_experts(config);
  }
  return spec;
}

// A layer's one part is always its "mixer", and has one "norm". transformers may replace the
// published "backbone" by "model".
Weights find_own_weights(const ModelSpec& spec, const TensorSource& source,
                         const LayerTensors& tensors) {
  const RenamedTensors renamed(
      source, {{"model.norm.", "model.norm_f."},
               {"embed_tokens.", "embeddings."},
               {"input_layernorm.", "norm."},
               {"post_attention_layernorm.", "norm."},
               {"self_attn.", "mixer."},
               {"mlp.", "mixer."},
               {"model.", source.contains("model.norm_f.weight") ? "model." : "backbone."}});
  return find_llama_like_weights(spec, renamed, tensors);
}

}  // namespace

extern const Family kFamily{.model_type = "nemotron_h",
                            .architecture = "NemotronHForCausalLM",
                            .read_spec = read_spec,
                            .find_weights = find_own_weights};

}  // namespace reasoning_core::families::nemotron_h
