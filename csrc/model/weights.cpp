#include "model/weights.h"

namespace reasoning_core {
namespace {

using Roles = std::vector<std::pair<const Linear*, MatrixRole>>;

// These unpack all of a part's fields by name, so that a new matrix does not compile until it has
// been listed.
Roles roles_in(Absent /*part*/) { return {}; }

Roles roles_in(const AttentionWeights& attention) {
  const auto& [query, key, value, output, query_norm, key_norm] = attention;
  return {{&query, MatrixRole::kQuery},
          {&key, MatrixRole::kKey},
          {&value, MatrixRole::kValue},
          {&output, MatrixRole::kOutput}};
}

Roles roles_in(const MlpWeights& mlp) {
  const auto& [gate, up, down] = mlp;
  return {{&gate, MatrixRole::kGate}, {&up, MatrixRole::kUp}, {&down, MatrixRole::kDown}};
}

Roles roles_in(const EagleWeights& eagle) {
  const auto& [fuse, hidden_norm, query, key, value, norm_before_residual] = eagle;
  return {{&fuse, MatrixRole::kOther},
          {&query, MatrixRole::kQuery},
          {&key, MatrixRole::kKey},
          {&value, MatrixRole::kValue}};
}

}  // namespace

std::vector<ModelMatrix> list_matrices(const Weights& weights) {
  std::vector<ModelMatrix> matrices{
      {&weights.embedding, weights.head ? MatrixRole::kEmbedding : MatrixRole::kHead, 0}};
  if (weights.head) matrices.push_back({&*weights.head, MatrixRole::kHead, 0});
  int layer = 0;
  const auto add = [&](const auto& part) {
    for (const auto& [linear, role] : roles_in(part)) matrices.push_back({linear, role, layer});
  };
  if (weights.eagle) add(*weights.eagle);
  for (const LayerWeights& own : weights.layers) {
    std::visit(add, own.mixer);
    std::visit(add, own.feed_forward);
    ++layer;
  }
  return matrices;
}

Tensor TensorLoader::vector(const std::string& name, int size) {
  return inventory_->vectors.emplace_back(source_->get(name, {size}));
}

Tensor TensorLoader::matrix(const std::string& name, int rows, int columns) {
  return inventory_->matrices.emplace_back(source_->get(name, {rows, columns}));
}

Linear TensorLoader::linear(const std::string& name, int outputs, int inputs, bool has_bias) {
  Linear linear{matrix(name + ".weight", outputs, inputs)};
  if (has_bias) linear.bias = vector(name + ".bias", outputs);
  return linear;
}

}  // namespace reasoning_core
