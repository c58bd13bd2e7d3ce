// SmolLM3 is Llama without RoPE in some layers, by default in every fourth.
#include "model/family.h"
#include "model/llama_config.h"

namespace reasoning_core::families::smollm3 {
namespace {

// Despite its name, "no_rope_layers" has a 1 for each layer that does use RoPE.
bool has_rope(const Fields& config, int layer) {
  const Json& listed = config.array("no_rope_layers");
  const int interval = config.integer("no_rope_layer_interval", 1, kMaxContext).value_or(4);
  if (listed.empty()) return (layer + 1) % interval != 0;
  if (layer >= std::ssize(listed))
    config.reject("no_rope_layers", "a list with an entry for each layer", listed);
  return config.as_integer(listed[layer], "no_rope_layers", 0, 1) == 1;
}

ModelSpec read_spec(const Fields& config) {
  const bool attention_bias = config.flag("attention_bias").value_or(false);
  ModelSpec spec = read_llama_like(config, {.kv_heads = 4,
                                            .tied_embeddings = true,
                                            .rope = {.theta = 2'000'000},
                                            .qkv_bias = attention_bias,
                                            .output_bias = attention_bias,
                                            .mlp_bias = config.flag("mlp_bias").value_or(false)});
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    if (!has_rope(config, layer)) spec.layers[layer].attention()->rope.reset();
  }
  add_optional_windows(
      config, std::nullopt, [&](int layer) { return !has_rope(config, layer); }, spec);
  return spec;
}

}  // namespace

extern const Family kFamily{
    .model_type = "smollm3", .architecture = "SmolLM3ForCausalLM", .read_spec = read_spec};

}  // namespace reasoning_core::families::smollm3
