// gpt-oss has a window in every other layer, attention sinks, and experts with biases and a clamped
// SwiGLU. It is published with its experts in MXFP4.
#include "model/expert_config.h"
#include "model/family.h"
#include "model/llama_config.h"

namespace reasoning_core::families::gpt_oss {
namespace {

Rope read_own_rope(const Fields& config, int head_dim, ModelSpec& spec) {
  const Json usual{{"rope_type", "yarn"},
                   {"factor", 32},
                   {"truncate", false},
                   {"original_max_position_embeddings", 4096}};
  const Fields given = rope_settings_in(config);
  return read_rope(config, given.json().empty() ? Fields(usual, config.source()) : given,
                   {.theta = 150'000}, head_dim, spec);
}

// A softmax over the chosen experts equals one over all of them that is normalised again.
ExpertsSpec read_experts(const Fields& config, int size) {
  return {.routing = read_expert_counts(config, "num_experts",
                                        {.experts = 128, .chosen = 4, .normalise = true}),
          .size = size,
          .bias = true,
          .activation = {.slope = static_cast<float>(config.number("swiglu_alpha").value_or(1.702)),
                         .limit = static_cast<float>(config.number("swiglu_limit").value_or(7)),
                         .up_offset = 1}};
}

ModelSpec read_spec(const Fields& config) {
  const bool bias = config.flag("attention_bias").value_or(true);
  const LlamaLike family{.context_length = 131072,
                         .kv_heads = 8,
                         .head_dim = 64,
                         .norm_epsilon = 1e-5,
                         .qkv_bias = bias,
                         .output_bias = bias};
  ModelSpec spec = read_without_mixers(config, family);
  AttentionSpec attention = read_attention(config, family, spec.hidden_size);
  attention.rope = read_own_rope(config, attention.head_dim, spec);
  attention.sinks = true;
  for (LayerSpec& layer : spec.layers) layer = {attention, read_experts(config, layer.mlp()->size)};
  add_windows(config, 128, [](int layer) { return layer % 2 == 0; }, spec);
  return spec;
}

// In floats, an expert's matrix is [input][output]. In MXFP4 it is the usual way round.
Linear find_matrix(TensorLoader& loader, const std::string& name, int expert, int count,
                   const Tensor& biases, int inputs, const std::shared_ptr<LastTranspose>& last) {
  const int outputs = biases.columns;
  return {loader.contains(name)
              ? loader.slice(name, expert, count, inputs, outputs).transposed(last)
              : loader.slice(name, expert, count, outputs, inputs),
          biases.some_rows(expert, 1)};
}

ExpertsWeights find_own_experts(TensorLoader& loader, const std::string& prefix,
                                const ExpertsSpec& spec, int hidden_size,
                                const ExpertNames& /*names*/) {
  const int count = spec.routing.experts;
  const std::string gate_up = prefix + "mlp.experts.gate_up_proj";
  const std::string down = prefix + "mlp.experts.down_proj";
  ExpertsWeights weights{.router = loader.linear(prefix + "mlp.router", count, hidden_size, true)};
  weights.router.may_quantise = false;
  const Tensor gate_up_biases =
      loader.flat(gate_up + "_bias", count * 2 * spec.size).reshaped(count, 2 * spec.size);
  const Tensor down_biases =
      loader.flat(down + "_bias", count * hidden_size).reshaped(count, hidden_size);
  const auto last = std::make_shared<LastTranspose>();
  for (int expert = 0; expert < count; ++expert) {
    const Linear both =
        find_matrix(loader, gate_up, expert, count, gate_up_biases, hidden_size, last);
    weights.routed.push_back(
        {.gate = both.periodic_outputs(2, 0, 1),
         .up = both.periodic_outputs(2, 1, 1),
         .down = find_matrix(loader, down, expert, count, down_biases, spec.size, last)});
  }
  return weights;
}

}  // namespace

extern const Family kFamily{.model_type = "gpt_oss",
                            .architecture = "GptOssForCausalLM",
                            .read_spec = read_spec,
                            .tensors = {.find_experts = find_own_experts}};

}  // namespace reasoning_core::families::gpt_oss
