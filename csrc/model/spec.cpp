#include "model/spec.h"

namespace reasoning_core {

void ModelSpec::cut_context(int length, const std::string& reason) {
  if (length >= context_length) return;
  context_length = length;
  context_cut_by = reason;
}

std::vector<const AttentionSpec*> ModelSpec::attentions() const {
  std::vector<const AttentionSpec*> found;
  for (const LayerSpec& layer : layers) {
    if (layer.attention()) found.push_back(layer.attention());
  }
  return found;
}

double ModelSpec::total_query_size() const {
  double total = 0;
  for (const AttentionSpec* attention : attentions()) total += attention->query_size();
  return total;
}

double ModelSpec::total_kv_size() const {
  double total = 0;
  for (const AttentionSpec* attention : attentions()) total += attention->kv_size();
  return total;
}

double ModelSpec::layer_weights() const {
  double width = 2 * total_query_size() + 2 * total_kv_size();
  for (const LayerSpec& layer : layers) {
    if (const MlpSpec* mlp = layer.mlp()) width += 3.0 * mlp->size;
  }
  return width * hidden_size;
}

}  // namespace reasoning_core
