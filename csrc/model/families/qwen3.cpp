// The dense Qwen3 models are Llama with a norm on each head of the queries and the keys.
#include "model/family.h"
#include "model/llama_config.h"

namespace reasoning_core::families::qwen3 {
namespace {

ModelSpec read_spec(const Fields& config) {
  const bool attention_bias = config.flag("attention_bias").value_or(false);
  ModelSpec spec = read_llama_like(config, {.kv_heads = 32,
                                            .head_dim = 128,
                                            .qkv_bias = attention_bias,
                                            .output_bias = attention_bias,
                                            .qk_norm = true});
  add_qwen_windows(config, spec);
  return spec;
}

}  // namespace

extern const Family kFamily{
    .model_type = "qwen3", .architecture = "Qwen3ForCausalLM", .read_spec = read_spec};

}  // namespace reasoning_core::families::qwen3
