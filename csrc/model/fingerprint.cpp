#include "model/fingerprint.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "base/numeric.h"
#include "model/quantised_matrix.h"

namespace reasoning_core {
namespace {

constexpr std::size_t kChecksumPiece = std::size_t{1} << 20;

// Each function below unpacks all of a struct's fields by name, so that a new field does not
// compile until it has been considered here.

void add_part(Sha256& /*hash*/, Absent /*part*/) {}

void add_part(Sha256& hash, const Rope& rope) {
  const auto& [frequencies, magnitude] = rope;
  hash.add_list(frequencies).add(magnitude);
}

void add_part(Sha256& hash, const AttentionSpec& attention) {
  const auto& [heads, kv_heads, head_dim, qkv_bias, output_bias, qk_norm, qk_norm_spans_heads, rope,
               query_multiplier, window, latent_dim, gated, sinks, value_norm, keys_give_values,
               kv_source] = attention;
  hash.add(heads).add(kv_heads).add(head_dim).add(qkv_bias).add(output_bias).add(qk_norm);
  hash.add(query_multiplier).add(window.value_or(0));
  add_part(hash, rope.value_or(Rope{}));
  // Stored pages of models without these two must keep their names.
  if (qk_norm_spans_heads || latent_dim > 0) hash.add(qk_norm_spans_heads).add(latent_dim);
  if (gated || sinks || value_norm || keys_give_values || kv_source)
    hash.add(gated).add(sinks).add(value_norm).add(keys_give_values).add(kv_source.value_or(-1));
}

void add_part(Sha256& hash, const LatentAttentionSpec& attention) {
  const auto& [absorbed, query_rank, plain_dim, value_dim, input_bias, interleaved_rope,
               norm_epsilon] = attention;
  add_part(hash, absorbed);
  hash.add(query_rank).add(plain_dim).add(value_dim).add(input_bias).add(interleaved_rope);
  hash.add(norm_epsilon);
}

void add_part(Sha256& hash, const RecurrentSpec& recurrent) {
  const auto& [kind, key_heads, value_heads, key_dim, value_dim, taps, convolution_bias,
               projection_bias, least_step, largest_step] = recurrent;
  hash.add(static_cast<int>(kind)).add(key_heads).add(value_heads).add(key_dim).add(value_dim);
  hash.add(taps).add(convolution_bias).add(projection_bias).add(least_step).add(largest_step);
}

void add_part(Sha256& hash, const Activation& activation) {
  const auto& [kind, slope, cubic, limit, up_offset] = activation;
  if (activation != Activation{})
    hash.add(static_cast<int>(kind)).add(slope).add(cubic).add(limit).add(up_offset);
}

void add_part(Sha256& hash, const ExpertsSpec& mixture) {
  const auto& [routing, size, shared_size, bias, activation, gates_shared, has_own_norms] = mixture;
  const auto& [experts, chosen, scoring, groups, kept_groups, scale, selection_bias, normalise] =
      routing;
  hash.add(size).add(shared_size).add(experts).add(chosen).add(static_cast<int>(scoring));
  hash.add(groups).add(kept_groups).add(scale).add(selection_bias).add(normalise);
  add_part(hash, activation);
  if (bias || gates_shared || has_own_norms) hash.add(bias).add(gates_shared).add(has_own_norms);
}

void add_part(Sha256& hash, const MlpSpec& mlp) {
  const auto& [size, bias, activation] = mlp;
  hash.add(size).add(bias);
  add_part(hash, activation);
}

void add_layer(Sha256& hash, const LayerSpec& layer) {
  const auto& [mixer, feed_forward, residual_multiplier, norms, own_input_size] = layer;
  const auto& [inputs, outputs, scales_stream] = norms;
  const auto add = [&](const auto& part) { add_part(hash, part); };
  hash.add(mixer.index()).add(feed_forward.index()).add(residual_multiplier);
  std::visit(add, mixer);
  std::visit(add, feed_forward);
  if (norms != LayerNorms{} || own_input_size > 0)
    hash.add(inputs).add(outputs).add(scales_stream).add(own_input_size);
}

// Stored pages are named by the fingerprint, so what is hashed for a model must never change. Disk
// cache 1 and remote page 1 describe a model by one plain layer, and by which layers use RoPE. This
// hashes that summary, and returns the layers that it describes.
std::vector<LayerSpec> add_summary(Sha256& hash, const ModelSpec& spec) {
  AttentionSpec first;
  MlpSpec mlp;
  Rope rope;
  for (const LayerSpec& layer : std::views::reverse(spec.layers)) {
    if (layer.mlp()) mlp = *layer.mlp();
    if (layer.attention()) first = *layer.attention();
    if (first.rope) rope = *first.rope;
  }
  hash.add_list(spec.architecture).add(spec.norm_epsilon);
  hash.add_list(rope.frequencies).add(rope.magnitude);
  hash.add(spec.vocab_size).add(spec.hidden_size).add(mlp.size).add(spec.layer_count());
  hash.add(first.heads).add(first.kv_heads).add(first.head_dim).add(spec.tied_embeddings);
  hash.add(first.qkv_bias).add(first.output_bias).add(mlp.bias).add(first.qk_norm);
  std::vector<LayerSpec> described;
  for (const LayerSpec& layer : spec.layers) {
    const bool has_rope = layer.attention() && layer.attention()->rope;
    hash.add(has_rope);
    described.push_back({AttentionSpec{.heads = first.heads,
                                       .kv_heads = first.kv_heads,
                                       .head_dim = first.head_dim,
                                       .qkv_bias = first.qkv_bias,
                                       .output_bias = first.output_bias,
                                       .qk_norm = first.qk_norm,
                                       .rope = has_rope ? std::optional(rope) : std::nullopt},
                         MlpSpec{.size = mlp.size, .bias = mlp.bias}});
  }
  return described;
}

// Whatever the summary does not describe follows it. The context's length and the MTP head
// change no result, and each quantised matrix has its own scheme hashed. The range of the
// activations matters only through the arithmetic id.
void add_spec(Sha256& hash, const ModelSpec& spec) {
  const auto& [architecture, vocab_size, hidden_size, context_length, context_cut_by, norm_epsilon,
               tied_embeddings, embedding_multiplier, logit_multiplier, logit_cap,
               overflows_float16, layers, quantisation, mtp_layer] = spec;
  const std::vector<LayerSpec> described = add_summary(hash, spec);
  if (logit_cap != 0) hash.add(logit_cap);
  if (layers == described && embedding_multiplier == 1 && logit_multiplier == 1) return;
  hash.add(embedding_multiplier).add(logit_multiplier);
  for (const LayerSpec& layer : layers) add_layer(hash, layer);
}

}  // namespace

// Weights are the operator's own, so their pieces need only a fast checksum.
Digest fingerprint(const ModelSpec& spec, const Weights& weights, ThreadPool& pool,
                   const std::function<void()>& between_tensors) {
  Sha256 hash;
  add_spec(hash, spec);
  std::vector<std::vector<std::byte>> buffers(pool.threads(),
                                              std::vector<std::byte>(kChecksumPiece));
  const auto add_bytes = [&](std::size_t size, const ReadBytes& read) {
    std::vector<std::uint64_t> sums(ceil_div(size, kChecksumPiece));
    pool.run(count_of(sums), [&](int piece, int thread) {
      const std::size_t bytes = std::min(kChecksumPiece, size - piece * kChecksumPiece);
      read(piece * kChecksumPiece, bytes, buffers[thread].data());
      sums[piece] = checksum(std::span(buffers[thread]).first(bytes));
    });
    hash.add_list(sums);
  };
  const auto add_tensor = [&](const Tensor& tensor) {
    if (between_tensors) between_tensors();
    if (!tensor.quantised) {
      hash.add(static_cast<int>(tensor.dtype));
      add_bytes(tensor.bytes(), tensor.read);
      return;
    }
    const auto& [codes, group, has_zeros, factor, order, read_rows, stored, settings] =
        *tensor.quantised;
    // A negative number sets this apart from any type of floats.
    hash.add(-1 - static_cast<int>(codes)).add(group).add(has_zeros).add_list(settings);
    for (const auto& [size, read] : stored) add_bytes(size, read);
  };
  std::ranges::for_each(weights.inventory.matrices, add_tensor);
  std::ranges::for_each(weights.inventory.vectors, add_tensor);
  return hash.finish();
}

}  // namespace reasoning_core
