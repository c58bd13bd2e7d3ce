#include "model/latent_config.h"

#include <cmath>

#include "model/llama_config.h"

namespace reasoning_core {
namespace {

// transformers and DeepSeek's own code use this for the inner norms, whatever "rms_norm_eps" is.
constexpr float kInnerEpsilon = 1e-6F;

int even_size(const Fields& config, const std::string& key, int usual) {
  const int size = config.integer(key, 2, kMaxHeadDim).value_or(usual);
  if (size % 2 != 0) config.reject(key, "even", size);
  return size;
}

AttentionSpec read_absorbed(const Fields& config, int plain_dim, bool rotates, ModelSpec& spec) {
  const int rotary_dim = even_size(config, "qk_rope_head_dim", 64);
  AttentionSpec absorbed;
  absorbed.heads = required_size(config, "num_attention_heads", kMaxLayersOrHeads);
  absorbed.kv_heads = 1;
  absorbed.latent_dim = even_size(config, "kv_lora_rank", 512);
  absorbed.head_dim = absorbed.latent_dim + rotary_dim;
  absorbed.output_bias = config.flag("attention_bias").value_or(false);
  absorbed.rope =
      rotates ? read_rope(config, {}, rotary_dim, spec) : Rope{std::vector<float>(rotary_dim / 2)};
  // The kernels divide by the root of the absorbed head's size, where the model means its own.
  const double widening = 1.0 * absorbed.head_dim / (plain_dim + rotary_dim);
  absorbed.query_multiplier =
      static_cast<float>((rotates ? read_score_gain(config) : 1) * std::sqrt(widening));
  return absorbed;
}

}  // namespace

void add_latent_attention(const Fields& config, const LatentSizes& usual, ModelSpec& spec) {
  LatentAttentionSpec attention;
  attention.plain_dim =
      config.integer("qk_nope_head_dim", 1, kMaxHeadDim).value_or(usual.plain_dim);
  attention.value_dim = config.integer("v_head_dim", 1, kMaxHeadDim).value_or(usual.value_dim);
  attention.absorbed = read_absorbed(config, attention.plain_dim, usual.rotates, spec);
  attention.input_bias = attention.absorbed.output_bias;
  attention.norm_epsilon = kInnerEpsilon;
  // For these two keys a null means "none", and only a missing key means the default.
  attention.query_rank = config.integer("q_lora_rank", 1, kMaxWidth)
                             .value_or(config.has_key("q_lora_rank") ? 0 : usual.query_rank);
  attention.interleaved_rope =
      config.flag("rope_interleave").value_or(!config.has_key("rope_interleave"));
  for (LayerSpec& layer : spec.layers) layer.mixer = attention;
}

}  // namespace reasoning_core
