// Llama 2 and 3, and the many models that are published under their architecture.
#include "model/family.h"
#include "model/llama_config.h"

namespace reasoning_core::families::llama {
namespace {

ModelSpec read_spec(const Fields& config) {
  const bool attention_bias = config.flag("attention_bias").value_or(false);
  return read_llama_like(config, {.context_length = 2048,
                                  .qkv_bias = attention_bias,
                                  .output_bias = attention_bias,
                                  .mlp_bias = config.flag("mlp_bias").value_or(false)});
}

}  // namespace

extern const Family kFamily{
    .model_type = "llama", .architecture = "LlamaForCausalLM", .read_spec = read_spec};

}  // namespace reasoning_core::families::llama
