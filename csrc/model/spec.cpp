#include "model/spec.h"

#include <algorithm>

namespace reasoning_core {

void ModelSpec::cut_context(int length, const std::string& reason) {
  if (length >= context_length) return;
  context_length = length;
  context_cut_by = reason;
}

int ModelSpec::sliding_window(int layer) const {
  const AttentionSpec* attention = layers[layer].attention();
  const int window = attention ? attention->window.value_or(0) : 0;
  return window < context_length ? window : 0;
}

bool ModelSpec::splits_pages() const {
  return std::ranges::none_of(layers, [](const LayerSpec& layer) { return layer.latent(); });
}

int ModelSpec::most_chosen() const {
  int most = 0;
  for (const LayerSpec& layer : layers) {
    if (layer.experts()) most = std::max(most, layer.experts()->routing.chosen);
  }
  return most;
}

std::vector<const AttentionSpec*> ModelSpec::attentions() const {
  std::vector<const AttentionSpec*> found;
  for (const LayerSpec& layer : layers) {
    if (layer.attention()) found.push_back(layer.attention());
  }
  return found;
}

}  // namespace reasoning_core
