#include "model/weights.h"

namespace reasoning_core {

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
