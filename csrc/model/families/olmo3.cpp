// Olmo 3 normalises the outputs of a layer's parts and not their inputs. Three layers in four have
// a window, and only the others scale their RoPE.
#include "model/family.h"
#include "model/llama_config.h"

namespace reasoning_core::families::olmo3 {
namespace {

constexpr RopeRules kRope{.theta = 500'000};

ModelSpec read_spec(const Fields& config) {
  const bool bias = config.flag("attention_bias").value_or(false);
  const LlamaLike family{.context_length = 2048,
                         .norm_epsilon = 1e-5,
                         .qkv_bias = bias,
                         .output_bias = bias,
                         .qk_norm = true};
  ModelSpec spec = read_without_mixers(config, family);
  AttentionSpec full = read_attention(config, family, spec.hidden_size);
  full.qk_norm_spans_heads = true;
  AttentionSpec sliding = full;
  const Fields by_type = config.object("rope_parameters");
  const Fields scaled =
      by_type.find("full_attention") ? by_type.object("full_attention") : rope_settings_in(config);
  full.rope = read_rope(config, scaled, kRope, full.head_dim, spec);
  sliding.rope = read_rope(config, by_type.object("sliding_attention"), kRope, full.head_dim, spec);
  sliding.window = read_window(config, 4096);
  const std::vector<bool> slides = read_layer_types(config, spec, "sliding_attention",
                                                    [](int layer) { return (layer + 1) % 4 != 0; });
  for (int index = 0; index < spec.layer_count(); ++index) {
    LayerSpec& layer = spec.layers[index];
    layer.mixer = slides[index] ? sliding : full;
    layer.norms = {.inputs = false, .outputs = true};
  }
  return spec;
}

}  // namespace

extern const Family kFamily{
    .model_type = "olmo3", .architecture = "Olmo3ForCausalLM", .read_spec = read_spec};

}  // namespace reasoning_core::families::olmo3
