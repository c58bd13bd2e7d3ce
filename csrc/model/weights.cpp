#include "model/weights.h"

namespace reasoning_core {
namespace {

using Matrices = std::vector<ModelMatrix>;

// These unpack all of a part's fields by name, so that a new matrix does not compile until it has
// been listed.
Matrices matrices_in(Absent /*part*/) { return {}; }

Matrices matrices_in(const AttentionWeights& attention) {
  const auto& [query, key, value, output, query_norm, key_norm, gate, sinks] = attention;
  Matrices matrices{{&query, MatrixRole::kQuery},
                    {&key, MatrixRole::kKey},
                    {&value, MatrixRole::kValue},
                    {&output, MatrixRole::kOutput}};
  if (gate) matrices.push_back({&*gate, MatrixRole::kGate});
  return matrices;
}

Matrices matrices_in(const RecurrentWeights& recurrent) {
  const auto& [query, key, value, strength, decay_down, gate_down, decay, gate, taps, tap_biases,
               log_rates, decay_bias, skip, norm, output] = recurrent;
  Matrices matrices{{&query, MatrixRole::kQuery}, {&key, MatrixRole::kKey},
                    {&value, MatrixRole::kValue}, {&decay, MatrixRole::kOther},
                    {&gate, MatrixRole::kGate},   {&output, MatrixRole::kOutput}};
  for (const std::optional<Linear>* other : {&strength, &decay_down, &gate_down}) {
    if (other->has_value()) matrices.push_back({&other->value(), MatrixRole::kOther});
  }
  return matrices;
}

Matrices matrices_in(const OwnInputWeights& own) {
  const auto& [embedding, projection, projection_norm, gate, output, output_norm] = own;
  return {{&embedding, MatrixRole::kEmbedding},
          {&projection, MatrixRole::kOther},
          {&gate, MatrixRole::kOther},
          {&output, MatrixRole::kOther}};
}

Matrices matrices_in(const LatentAttentionWeights& attention) {
  const auto& [query_down, query_norm, query, latent, latent_norm, keys, values, output] =
      attention;
  Matrices matrices{
      {&query, MatrixRole::kQuery}, {&latent, MatrixRole::kValue}, {&output, MatrixRole::kOutput}};
  if (query_down) matrices.push_back({&*query_down, MatrixRole::kQuery});
  for (const Linear& head : keys) matrices.push_back({&head, MatrixRole::kKey});
  for (const Linear& head : values) matrices.push_back({&head, MatrixRole::kValue});
  return matrices;
}

Matrices matrices_in(const MlpWeights& mlp) {
  const auto& [gate, up, down] = mlp;
  return {{&gate, MatrixRole::kGate}, {&up, MatrixRole::kUp}, {&down, MatrixRole::kDown}};
}

Matrices matrices_in(const ExpertsWeights& experts) {
  const auto& [router, selection_bias, routed, shared, shared_gate, norms] = experts;
  Matrices matrices = shared ? matrices_in(*shared) : Matrices();
  matrices.push_back({&router, MatrixRole::kOther});
  if (shared_gate) matrices.push_back({&*shared_gate, MatrixRole::kOther});
  for (const MlpWeights& expert : routed) {
    for (const ModelMatrix& matrix : matrices_in(expert))
      matrices.push_back({.linear = matrix.linear, .role = matrix.role, .routed = true});
  }
  return matrices;
}

Matrices matrices_in(const EagleWeights& eagle) {
  const auto& [fuse, hidden_norm, query, key, value, norm_before_residual] = eagle;
  return {{&fuse, MatrixRole::kOther},
          {&query, MatrixRole::kQuery},
          {&key, MatrixRole::kKey},
          {&value, MatrixRole::kValue}};
}

Matrices matrices_in(const MtpWeights& mtp) {
  const auto& [target_final_norm, embedding_norm, hidden_norm, from_embedding, from_hidden] = mtp;
  return {{&from_embedding, MatrixRole::kOther}, {&from_hidden, MatrixRole::kOther}};
}

}  // namespace

Linear Linear::periodic_outputs(int period, int first, int count) const {
  Linear part{period == weight.rows ? weight.some_rows(first, count)
                                    : weight.periodic_rows(period, first, count),
              std::nullopt, may_quantise};
  if (bias)
    part.bias = bias->as_column().periodic_rows(period, first, count).reshaped(1, part.weight.rows);
  return part;
}

std::vector<ModelMatrix> list_matrices(const Weights& weights) {
  Matrices matrices{
      {&weights.embedding, weights.head ? MatrixRole::kEmbedding : MatrixRole::kHead}};
  if (weights.head) matrices.push_back({&*weights.head, MatrixRole::kHead});
  int layer = 0;
  const auto add = [&](const auto& part) {
    for (const ModelMatrix& matrix : matrices_in(part)) {
      if (matrix.linear->weight.rows > 0) matrices.emplace_back(matrix).layer = layer;
    }
  };
  if (weights.eagle) add(*weights.eagle);
  if (weights.mtp) add(*weights.mtp);
  for (const LayerWeights& own : weights.layers) {
    std::visit(add, own.mixer);
    std::visit(add, own.feed_forward);
    if (own.own_input) add(*own.own_input);
    ++layer;
  }
  return matrices;
}

Tensor TensorLoader::vector(const std::string& name, int size) {
  return inventory_->vectors.emplace_back(source_->get(name, {size}));
}

Tensor TensorLoader::flat(const std::string& name, int count) {
  return inventory_->vectors.emplace_back(source_->get_flat(name, count));
}

Tensor TensorLoader::matrix(const std::string& name, int rows, int columns) {
  return inventory_->matrices.emplace_back(source_->get(name, {rows, columns}));
}

Tensor TensorLoader::slice(const std::string& name, int index, int count, int rows, int columns) {
  return inventory_->matrices.emplace_back(source_->get_slice(name, index, count, rows, columns));
}

Linear TensorLoader::linear(const std::string& name, int outputs, int inputs, bool has_bias) {
  Linear linear{matrix(name + ".weight", outputs, inputs)};
  if (has_bias) linear.bias = vector(name + ".bias", outputs);
  return linear;
}

}  // namespace reasoning_core
