// Kimi Linear has three layers of Kimi Delta Attention to one of latent attention without RoPE, and
// DeepSeek's experts under other names.
#include "model/expert_config.h"
#include "model/family.h"
#include "model/latent_config.h"
#include "model/llama_config.h"
#include "model/renamed_tensors.h"

namespace reasoning_core::families::kimi_linear {
namespace {

// Kimi K3 has this model_type too, with further mechanisms that transformers would leave out.
void require_kimi_linear(const Fields& config) {
  const Fields linear = config.object("linear_attn_config");
  for (const char* key : {"attn_res_block_size", "routed_expert_hidden_size", "gate_lower_bound"}) {
    if (!config.find(key) && !linear.find(key)) continue;
    fail(ErrorCode::kModel, config.source(),
         ": this variant of kimi_linear is not supported, since it has \"", key, '"');
  }
  config.require_if_given("mla_use_nope", true);
  config.require_if_given("mla_use_output_gate", false);
  config.require_if_given("moe_router_activation_func", "sigmoid");
  linear.require_if_given("use_full_rank_gate", false);
}

// The published config has these sizes in "linear_attn_config", and transformers' has them outside.
RecurrentSpec read_kda(const Fields& config) {
  const auto size = [&](const char* inner_key, const char* key, int most, int usual) {
    return config.object("linear_attn_config")
        .integer(inner_key, 1, most)
        .value_or(config.integer(key, 1, most).value_or(usual));
  };
  const int heads = size("num_heads", "linear_num_heads", kMaxLayersOrHeads, 32);
  const int dim = size("head_dim", "linear_head_dim", kMaxRecurrentDim, 128);
  return {.kind = RecurrentSpec::Kind::kKda,
          .key_heads = heads,
          .value_heads = heads,
          .key_dim = dim,
          .value_dim = dim,
          .taps = size("short_conv_kernel_size", "linear_conv_kernel_dim", kMaxConvolutionTaps, 4)};
}

void add_experts(const Fields& config, ModelSpec& spec) {
  // These are DeepSeek's keys under Kimi's names.
  constexpr std::pair<const char*, const char*> kNames[] = {
      {"num_experts", "n_routed_experts"},
      {"num_experts_per_token", "num_experts_per_tok"},
      {"num_shared_experts", "n_shared_experts"},
      {"moe_renormalize", "norm_topk_prob"},
      {"num_expert_group", "n_group"}};
  Json renamed = config.json();
  for (const auto& [own, usual] : kNames) {
    if (config.has_key(own)) renamed[usual] = config.json()[own];
  }
  const ExpertsSpec experts = read_deepseek_experts(
      Fields(renamed, config.source()),
      {.routing = {.experts = 256, .chosen = 8, .scale = 2.446F}, .size = 1024});
  if (!place_listed_experts(config, experts, spec)) place_experts(config, experts, 1, spec);
}

ModelSpec read_spec(const Fields& config) {
  require_kimi_linear(config);
  ModelSpec spec = read_without_mixers(
      config,
      {.context_length = config.integer("model_max_length", 1, kMaxContext).value_or(1 << 20),
       .norm_epsilon = 1e-5});
  add_latent_attention(
      config, {.query_rank = 0, .plain_dim = 128, .value_dim = 128, .rotates = false}, spec);
  // The published list counts the layers from 1.
  const Json& listed = config.object("linear_attn_config").array("kda_layers");
  const std::vector<bool> recurrent =
      read_layer_types(config, spec, "linear_attention", [&](int layer) {
        if (listed.empty()) return layer == 0 || layer % 4 != 0;
        return std::ranges::any_of(listed, [&](const Json& number) { return number == layer + 1; });
      });
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    if (recurrent[layer]) spec.layers[layer].mixer = read_kda(config);
  }
  add_experts(config, spec);
  return spec;
}

// The published checkpoint calls a mixture "block_sparse_moe", and a dense network "mlp". A
// checkpoint that transformers saved may have either name for both.
Weights find_own_weights(const ModelSpec& spec, const TensorSource& source,
                         const LayerTensors& tensors) {
  RenamedTensors::Changes changes;
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    const std::string prefix = concat("model.layers.", layer, ".");
    if (source.contains(prefix + "block_sparse_moe.gate.weight") ||
        source.contains(prefix + "block_sparse_moe.up_proj.weight"))
      changes.emplace_back(prefix + "mlp.", prefix + "block_sparse_moe.");
  }
  return find_llama_like_weights(spec, RenamedTensors(source, changes), tensors);
}

}  // namespace

extern const Family kFamily{.model_type = "kimi_linear",
                            .architecture = "KimiLinearForCausalLM",
                            .read_spec = read_spec,
                            .tensors = {.experts = {.gate = "w1", .up = "w3", .down = "w2"}},
                            .find_weights = find_own_weights};

}  // namespace reasoning_core::families::kimi_linear
