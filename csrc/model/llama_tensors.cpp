#include "model/llama_tensors.h"

#include "base/fail.h"
#include "model/latent_tensors.h"
#include "model/recurrent_tensors.h"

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

// If a layer's outputs have norms, the name that Llama has for the feed-forward network's input
// goes to the mixer's output.
void find_layer_norms(TensorLoader& loader, const std::string& prefix, const LayerSpec& spec,
                      int hidden_size, float offset, LayerWeights& layer) {
  const auto norm = [&](bool exists, const char* name) -> std::optional<Tensor> {
    if (!exists) return std::nullopt;
    return loader.vector(concat(prefix, name, "_layernorm.weight"), hidden_size).plus(offset);
  };
  const auto [inputs, outputs, scales_stream] = spec.norms;
  const bool mixes = !std::holds_alternative<Absent>(spec.mixer);
  const bool feeds = !std::holds_alternative<Absent>(spec.feed_forward);
  layer.mixer_norm = norm(mixes && inputs, "input");
  layer.feed_forward_norm = norm(feeds && inputs, outputs ? "pre_feedforward" : "post_attention");
  layer.mixer_output_norm = norm(mixes && outputs, "post_attention");
  layer.feed_forward_output_norm = norm(feeds && outputs, "post_feedforward");
  if (scales_stream) layer.stream_scale = loader.vector(prefix + "layer_scalar", 1);
}

// Two matrices hold the embeddings and the projections of all the layers side by side.
void find_own_inputs(const ModelSpec& spec, TensorLoader& loader, Weights& weights) {
  const int size = spec.layers.empty() ? 0 : spec.layers.front().own_input_size;
  if (size == 0) return;
  const int hidden = spec.hidden_size;
  const int all = size * spec.layer_count();
  const Tensor table = loader.matrix("model.embed_tokens_per_layer.weight", spec.vocab_size, all);
  const Tensor projection = loader.matrix("model.per_layer_model_projection.weight", all, hidden);
  const Tensor norm = loader.vector("model.per_layer_projection_norm.weight", size);
  for (int index = 0; index < spec.layer_count(); ++index) {
    const std::string prefix = concat("model.layers.", index, ".");
    weights.layers[index].own_input = {
        .embedding = {table.some_columns(index * size, size)},
        .projection = {projection.some_rows(index * size, size)},
        .projection_norm = norm,
        .gate = loader.linear(prefix + "per_layer_input_gate", size, hidden),
        .output = loader.linear(prefix + "per_layer_projection", hidden, size),
        .output_norm = loader.vector(prefix + "post_per_layer_input_norm.weight", hidden)};
  }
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
    if (!spec.kv_source)
      weights.key_norm =
          loader.vector(stem + "k_norm.weight", spans ? spec.kv_size() : spec.head_dim);
  }
  weights.query = loader.linear(stem + "q_proj", spec.query_size() * (spec.gated ? 2 : 1), inputs,
                                spec.qkv_bias);
  if (spec.gated) {
    // Each head's gates follow its queries.
    weights.gate = weights.query.periodic_outputs(2 * spec.head_dim, spec.head_dim, spec.head_dim);
    weights.query = weights.query.periodic_outputs(2 * spec.head_dim, 0, spec.head_dim);
  }
  if (!spec.kv_source) {
    weights.key = loader.linear(stem + "k_proj", spec.kv_size(), inputs, spec.qkv_bias);
    weights.value = spec.keys_give_values
                        ? weights.key
                        : loader.linear(stem + "v_proj", spec.kv_size(), inputs, spec.qkv_bias);
  }
  if (spec.sinks) weights.sinks = loader.vector(stem + "sinks", spec.heads);
  weights.output = loader.linear(stem + "o_proj", hidden_size, spec.query_size(), spec.output_bias);
  return weights;
}

AttentionWeights find_llama_attention(TensorLoader& loader, const std::string& prefix,
                                      const AttentionSpec& spec, int hidden_size) {
  return find_attention_over(hidden_size, loader, prefix, spec, hidden_size);
}

MlpWeights find_llama_mlp(TensorLoader& loader, const std::string& prefix, const MlpSpec& spec,
                          int hidden_size) {
  return find_network(loader, prefix + "mlp.", spec, hidden_size);
}

LayerWeights find_layer(TensorLoader& loader, const std::string& prefix, const LayerSpec& spec,
                        int hidden_size, const LayerTensors& tensors) {
  LayerWeights layer;
  find_layer_norms(loader, prefix, spec, hidden_size, tensors.norm_offset, layer);
  if (const LatentAttentionSpec* latent = spec.latent()) {
    layer.mixer = find_latent_attention(loader, prefix, *latent, hidden_size);
  } else if (const AttentionSpec* attention = spec.attention()) {
    AttentionWeights found = tensors.attention(loader, prefix, *attention, hidden_size);
    if (found.query_norm) found.query_norm = found.query_norm->plus(tensors.norm_offset);
    if (found.key_norm) found.key_norm = found.key_norm->plus(tensors.norm_offset);
    layer.mixer = std::move(found);
  } else if (const RecurrentSpec* recurrent = spec.recurrent()) {
    layer.mixer = find_recurrent(loader, prefix, *recurrent, hidden_size);
  }
  if (const ExpertsSpec* experts = spec.experts())
    layer.feed_forward =
        tensors.find_experts(loader, prefix, *experts, hidden_size, tensors.experts);
  if (const MlpSpec* mlp = spec.mlp())
    layer.feed_forward = tensors.mlp(loader, prefix, *mlp, hidden_size);
  return layer;
}

Weights find_llama_like_weights(const ModelSpec& spec, const TensorSource& source,
                                const LayerTensors& tensors) {
  Weights weights;
  TensorLoader loader(source, weights.inventory);
  find_embeddings(spec, source, loader, weights);
  weights.final_norm =
      loader.vector("model.norm.weight", spec.hidden_size).plus(tensors.norm_offset);
  for (int index = 0; index < spec.layer_count(); ++index) {
    weights.layers.push_back(find_layer(loader, concat("model.layers.", index, "."),
                                        spec.layers[index], spec.hidden_size, tensors));
  }
  find_own_inputs(spec, loader, weights);
  return weights;
}

}  // namespace reasoning_core
