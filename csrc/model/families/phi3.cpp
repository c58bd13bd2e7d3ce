// Phi-3 and Phi-4 are Llama with fused projections, and with LongRoPE and partial rotation.
#include "model/family.h"
#include "model/llama_config.h"

namespace reasoning_core::families::phi3 {
namespace {

ModelSpec read_spec(const Fields& config) {
  return read_llama_like(config, {.context_length = 4096,
                                  .norm_epsilon = 1e-5,
                                  .rope = {.may_be_partial = true, .longrope_length = 4096},
                                  .window = read_window(config)});
}

AttentionWeights find_attention(TensorLoader& loader, const std::string& prefix,
                                const AttentionSpec& spec, int hidden_size) {
  const int queries = spec.query_size();
  const int keys = spec.kv_size();
  const Tensor fused =
      loader.matrix(prefix + "self_attn.qkv_proj.weight", queries + 2 * keys, hidden_size);
  return {.query = {fused.some_rows(0, queries)},
          .key = {fused.some_rows(queries, keys)},
          .value = {fused.some_rows(queries + keys, keys)},
          .output = loader.linear(prefix + "self_attn.o_proj", hidden_size, queries)};
}

MlpWeights find_mlp(TensorLoader& loader, const std::string& prefix, const MlpSpec& spec,
                    int hidden_size) {
  const Tensor fused =
      loader.matrix(prefix + "mlp.gate_up_proj.weight", 2 * spec.size, hidden_size);
  return {.gate = {fused.some_rows(0, spec.size)},
          .up = {fused.some_rows(spec.size, spec.size)},
          .down = loader.linear(prefix + "mlp.down_proj", hidden_size, spec.size)};
}

}  // namespace

extern const Family kFamily{.model_type = "phi3",
                            .architecture = "Phi3ForCausalLM",
                            .read_spec = read_spec,
                            .tensors = {.attention = find_attention, .mlp = find_mlp}};

}  // namespace reasoning_core::families::phi3
