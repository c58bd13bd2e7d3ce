#include "model/llama_tensors.h"

#include "base/fail.h"
#include "model/latent_tensors.h"

namespace reasoning_core {
namespace {

// A tied checkpoint may store the matrix under either name or both. If both are there and they
// differ, transformers leaves them untied.
void find_embeddings(const ModelSpec& spec, const TensorSource& source, TensorLoader& loader,
                     Weights& weights) {
  const std::string embedding = "model.embed_tokens.weight";
  const std::string head = "lm_head.weight";
  const bool head_alone =
      spec.tied_embeddings && source.contains(head) && !source.contains(embedding);
  weights.embedding = {
      loader.matrix(head_alone ? head : embedding, spec.vocab_size, spec.hidden_size)};
  const auto head_differs = [&] {
    return source.contains(head) && !head_alone &&
           !same_contents(source.get(head, {spec.vocab_size, spec.hidden_size}),
                          weights.embedding.weight);
  };
  if (!spec.tied_embeddings || head_differs())
    weights.head = {loader.matrix(head, spec.vocab_size, spec.hidden_size)};
}

}  // namespace

AttentionWeights find_attention_over(int inputs, TensorLoader& loader, const std::string& prefix,
                                     const AttentionSpec& spec, int hidden_size) {
  const std::string stem = prefix + "self_attn.";
  AttentionWeights weights;
  if (spec.qk_norm) {
    const bool spans = spec.qk_norm_spans_heads;
    weights.query_norm =
        loader.vector(stem + "q_norm.weight", spans ? spec.query_size() : spec.head_dim);
    weights.key_norm =
        loader.vector(stem + "k_norm.weight", spans ? spec.kv_size() : spec.head_dim);
  }
  weights.query = loader.linear(stem + "q_proj", spec.query_size(), inputs, spec.qkv_bias);
  weights.key = loader.linear(stem + "k_proj", spec.kv_size(), inputs, spec.qkv_bias);
  weights.value = loader.linear(stem + "v_proj", spec.kv_size(), inputs, spec.qkv_bias);
  weights.output = loader.linear(stem + "o_proj", hidden_size, spec.query_size(), spec.output_bias);
  return weights;
}

AttentionWeights find_llama_attention(TensorLoader& loader, const std::string& prefix,
                                      const AttentionSpec& spec, int hidden_size) {
  return find_attention_over(hidden_size, loader, prefix, spec, hidden_size);
}

MlpWeights find_llama_mlp(TensorLoader& loader, const std::string& prefix, const MlpSpec& spec,
                          int hidden_size) {
  return {.gate = loader.linear(prefix + "mlp.gate_proj", spec.size, hidden_size, spec.bias),
          .up = loader.linear(prefix + "mlp.up_proj", spec.size, hidden_size, spec.bias),
          .down = loader.linear(prefix + "mlp.down_proj", hidden_size, spec.size, spec.bias)};
}

LayerWeights find_layer(TensorLoader& loader, const std::string& prefix, const LayerSpec& spec,
                        int hidden_size, const LayerTensors& tensors) {
  LayerWeights layer;
  if (!std::holds_alternative<Absent>(spec.mixer))
    layer.mixer_norm = loader.vector(prefix + "input_layernorm.weight", hidden_size);
  if (!std::holds_alternative<Absent>(spec.feed_forward)) {
    layer.feed_forward_norm =
        loader.vector(prefix + "post_attention_layernorm.weight", hidden_size);
  }
  if (const LatentAttentionSpec* latent = spec.latent()) {
    layer.mixer = find_latent_attention(loader, prefix, *latent, hidden_size);
  } else if (const AttentionSpec* attention = spec.attention()) {
    layer.mixer = tensors.attention(loader, prefix, *attention, hidden_size);
  }
  if (const ExpertsSpec* experts = spec.experts())
    layer.feed_forward = find_experts(loader, prefix, *experts, hidden_size, tensors.experts);
  if (const MlpSpec* mlp = spec.mlp())
    layer.feed_forward = tensors.mlp(loader, prefix, *mlp, hidden_size);
  return layer;
}

Weights find_llama_like_weights(const ModelSpec& spec, const TensorSource& source,
                                const LayerTensors& tensors) {
  Weights weights;
  TensorLoader loader(source, weights.inventory);
  find_embeddings(spec, source, loader, weights);
  weights.final_norm = loader.vector("model.norm.weight", spec.hidden_size);
  for (int index = 0; index < spec.layer_count(); ++index) {
    weights.layers.push_back(find_layer(loader, concat("model.layers.", index, "."),
                                        spec.layers[index], spec.hidden_size, tensors));
  }
  return weights;
}

}  // namespace reasoning_core
