// Mistral is Llama with other defaults. Its first releases have a window in every layer.
#include "model/family.h"
#include "model/llama_config.h"

namespace reasoning_core::families::mistral {
namespace {

ModelSpec read_spec(const Fields& config) {
  return read_llama_like(
      config, {.context_length = 131072, .kv_heads = 8, .window = read_window(config, 4096)});
}

}  // namespace

extern const Family kFamily{
    .model_type = "mistral", .architecture = "MistralForCausalLM", .read_spec = read_spec};

}  // namespace reasoning_core::families::mistral
