#include "model/fingerprint.h"

#include <algorithm>
#include <vector>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

constexpr std::size_t kPieceBytes = std::size_t{1} << 20;

void add_spec(Sha256& hash, const ModelSpec& spec) {
  // All of its fields by name, so that a new one does not compile until it is considered here.
  const auto& [architecture, vocab_size, hidden_size, mlp_size, layers, heads, kv_heads, head_dim,
               context_length, norm_epsilon, tied, qkv_bias, output_bias, mlp_bias, qk_norm, rope,
               layer_has_rope] = spec;
  hash.add_list(architecture).add(norm_epsilon).add_list(rope.frequencies).add(rope.magnitude);
  for (const int size : {vocab_size, hidden_size, mlp_size, layers, heads, kv_heads, head_dim}) {
    hash.add(size);
  }
  for (const bool flag : {tied, qkv_bias, output_bias, mlp_bias, qk_norm}) hash.add(flag);
  for (const bool flag : layer_has_rope) hash.add(flag);
}

std::vector<const Tensor*> all_tensors(const Weights& weights) {
  std::vector<const Tensor*> tensors = weights.matrices();
  tensors.push_back(&weights.final_norm);
  for (const LayerWeights& layer : weights.layers) {
    tensors.insert(tensors.end(), {&layer.attention_norm, &layer.mlp_norm});
    for (const auto* tensor :
         {&layer.query_norm, &layer.key_norm, &layer.query.bias, &layer.key.bias, &layer.value.bias,
          &layer.output.bias, &layer.gate.bias, &layer.up.bias, &layer.down.bias}) {
      if (*tensor) tensors.push_back(&**tensor);
    }
  }
  return tensors;
}

}  // namespace

// Weights are the operator's own, so their pieces need only a fast checksum.
Digest fingerprint(const ModelSpec& spec, const Weights& weights, ThreadPool& pool,
                   const std::function<void()>& between_tensors) {
  Sha256 hash;
  add_spec(hash, spec);
  std::vector<std::vector<std::byte>> buffers(pool.threads(), std::vector<std::byte>(kPieceBytes));
  for (const Tensor* tensor : all_tensors(weights)) {
    if (between_tensors) between_tensors();
    std::vector<std::uint64_t> sums(ceil_div(tensor->bytes(), kPieceBytes));
    pool.run(count_of(sums), [&](int piece, int thread) {
      const std::size_t bytes = std::min(kPieceBytes, tensor->bytes() - piece * kPieceBytes);
      tensor->read(piece * kPieceBytes, bytes, buffers[thread].data());
      sums[piece] = checksum(std::span(buffers[thread]).first(bytes));
    });
    hash.add(static_cast<int>(tensor->dtype)).add_list(sums);
  }
  return hash.finish();
}

}  // namespace reasoning_core
