// Qwen2 and Qwen2.5 are Llama with biases on the queries, the keys and the values.
#include "model/family.h"
#include "model/llama_config.h"

namespace reasoning_core::families::qwen2 {
namespace {

ModelSpec read_spec(const Fields& config) {
  ModelSpec spec = read_llama_like(config, {.kv_heads = 32, .qkv_bias = true});
  add_qwen_windows(config, spec);
  return spec;
}

}  // namespace

extern const Family kFamily{
    .model_type = "qwen2", .architecture = "Qwen2ForCausalLM", .read_spec = read_spec};

}  // namespace reasoning_core::families::qwen2
