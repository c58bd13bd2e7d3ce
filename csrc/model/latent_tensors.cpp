#include "model/latent_tensors.h"

namespace reasoning_core {

LatentAttentionWeights find_latent_attention(TensorLoader& loader, const std::string& prefix,
                                             const LatentAttentionSpec& spec, int hidden_size) {
  const std::string stem = prefix + "self_attn.";
  const AttentionSpec& absorbed = spec.absorbed;
  LatentAttentionWeights weights;
  if (const int rank = spec.query_rank; rank > 0) {
    weights.query_down = loader.linear(stem + "q_a_proj", rank, hidden_size, spec.input_bias);
    weights.query_norm = loader.vector(stem + "q_a_layernorm.weight", rank);
    weights.query = loader.linear(stem + "q_b_proj", spec.query_size(), rank);
  } else {
    weights.query = loader.linear(stem + "q_proj", spec.query_size(), hidden_size);
  }
  weights.latent =
      loader.linear(stem + "kv_a_proj_with_mqa", absorbed.head_dim, hidden_size, spec.input_bias);
  weights.latent_norm = loader.vector(stem + "kv_a_layernorm.weight", absorbed.latent_dim);

  // This matrix gives each head's key and then its value.
  const int head_rows = spec.plain_dim + spec.value_dim;
  const Tensor both =
      loader.matrix(stem + "kv_b_proj.weight", absorbed.heads * head_rows, absorbed.latent_dim);
  const auto last = std::make_shared<LastTranspose>();
  for (int head = 0; head < absorbed.heads; ++head) {
    weights.keys.push_back({both.some_rows(head * head_rows, spec.plain_dim).transposed(last)});
    weights.values.push_back({both.some_rows(head * head_rows + spec.plain_dim, spec.value_dim)});
  }
  weights.output =
      loader.linear(stem + "o_proj", hidden_size, spec.output_size(), absorbed.output_bias);
  return weights;
}

}  // namespace reasoning_core
