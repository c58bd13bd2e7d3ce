#include "model/weights.h"

#include "base/fail.h"

namespace reasoning_core {
namespace {

Linear find_linear(const TensorSource& source, const std::string& name, int outputs, int inputs,
                   bool has_bias = false) {
  Linear linear{source.get(name + ".weight", {outputs, inputs}), std::nullopt};
  if (has_bias) linear.bias = source.get(name + ".bias", {outputs});
  return linear;
}

// A tied checkpoint may store the matrix under either name or both. If both are there and they
// differ, transformers leaves them untied.
void find_embeddings(const ModelSpec& spec, const TensorSource& source, Weights& weights) {
  const auto table = [&](const char* name) {
    return find_linear(source, name, spec.vocab_size, spec.hidden_size);
  };
  const bool has_head = source.contains("lm_head.weight");
  if (spec.tied_embeddings && has_head && !source.contains("model.embed_tokens.weight")) {
    weights.embedding = table("lm_head");
    return;
  }
  weights.embedding = table("model.embed_tokens");
  if (spec.tied_embeddings && !has_head) return;
  Linear head = table("lm_head");
  if (!spec.tied_embeddings || !same_contents(head.weight, weights.embedding.weight)) {
    weights.head = std::move(head);
  }
}

}  // namespace

std::vector<const Tensor*> Weights::matrices() const {
  std::vector<const Tensor*> all{&embedding.weight};
  if (head) all.push_back(&head->weight);
  for (const LayerWeights& layer : layers) {
    for (const Linear* linear : {&layer.query, &layer.key, &layer.value, &layer.output, &layer.gate,
                                 &layer.up, &layer.down}) {
      all.push_back(&linear->weight);
    }
  }
  if (eagle) {
    for (const Linear* linear : {&eagle->fuse, &eagle->query, &eagle->key, &eagle->value}) {
      all.push_back(&linear->weight);
    }
  }
  return all;
}

LayerWeights find_layer(const ModelSpec& spec, const TensorSource& source,
                        const std::string& prefix, int inputs) {
  const auto linear = [&](const char* name, int rows, int columns, bool has_bias) {
    return find_linear(source, prefix + name, rows, columns, has_bias);
  };
  const auto norm = [&](const char* name, int size) {
    return source.get(prefix + name + ".weight", {size});
  };
  const int hidden = spec.hidden_size;
  LayerWeights layer;
  layer.attention_norm = norm("input_layernorm", hidden);
  layer.query = linear("self_attn.q_proj", spec.query_size(), inputs, spec.qkv_bias);
  layer.key = linear("self_attn.k_proj", spec.kv_size(), inputs, spec.qkv_bias);
  layer.value = linear("self_attn.v_proj", spec.kv_size(), inputs, spec.qkv_bias);
  layer.output = linear("self_attn.o_proj", hidden, spec.query_size(), spec.output_bias);
  if (spec.qk_norm) {
    layer.query_norm = norm("self_attn.q_norm", spec.head_dim);
    layer.key_norm = norm("self_attn.k_norm", spec.head_dim);
  }
  layer.mlp_norm = norm("post_attention_layernorm", hidden);
  layer.gate = linear("mlp.gate_proj", spec.mlp_size, hidden, spec.mlp_bias);
  layer.up = linear("mlp.up_proj", spec.mlp_size, hidden, spec.mlp_bias);
  layer.down = linear("mlp.down_proj", hidden, spec.mlp_size, spec.mlp_bias);
  return layer;
}

Weights find_weights(const ModelSpec& spec, const TensorSource& source) {
  Weights weights;
  find_embeddings(spec, source, weights);
  for (int index = 0; index < spec.layers; ++index) {
    weights.layers.push_back(
        find_layer(spec, source, concat("model.layers.", index, "."), spec.hidden_size));
  }
  weights.final_norm = source.get("model.norm.weight", {spec.hidden_size});
  return weights;
}

}  // namespace reasoning_core
