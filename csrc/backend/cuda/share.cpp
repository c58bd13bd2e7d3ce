#include "backend/cuda/share.h"

#include <algorithm>
#include <initializer_list>
#include <numeric>

#include "base/fail.h"

namespace reasoning_core::cuda {
namespace {

// Returns the share of each of some parts, which follow one another and repeat `times`.
std::vector<float> cut(const std::vector<float>& values, std::initializer_list<int> parts,
                       int times, Share share) {
  std::vector<float> own;
  auto from = values.begin();
  for (int time = 0; time < times; ++time) {
    for (const int size : parts) {
      own.insert(own.end(), from + share.first_of(size), from + share.end_of(size));
      from += size;
    }
  }
  own.resize(own.size() + kBlockDims);
  return own;
}

}  // namespace

int lanes_of(const ModelSpec& spec) {
  int lanes = 0;
  for (const LayerSpec& layer : spec.layers) {
    if (layer.attention()) lanes = std::gcd(lanes, layer.attention()->kv_heads);
    if (layer.recurrent()) lanes = std::gcd(lanes, layer.recurrent()->key_heads);
  }
  return std::max(lanes, 1);
}

bool splits_heads(const ModelSpec& spec, int layer) {
  return spec.layers[layer].latent() || spec.splits_pages();
}

ModelSpec with_share_of_heads(ModelSpec spec, int count) {
  for (int index = 0; index < spec.layer_count(); ++index) {
    if (!splits_heads(spec, index)) continue;
    LayerSpec& layer = spec.layers[index];
    if (LatentAttentionSpec* latent = layer.latent()) {
      latent->absorbed.heads /= count;
    } else if (AttentionSpec* attention = layer.attention()) {
      attention->heads /= count;
      attention->kv_heads /= count;
    } else if (RecurrentSpec* recurrent = layer.recurrent()) {
      recurrent->key_heads /= count;
      recurrent->value_heads /= count;
    }
  }
  return spec;
}

RecurrentVectors share_of(const RecurrentVectors& vectors, const RecurrentSpec& spec, Share share) {
  const std::initializer_list<int> channels{spec.key_size(), spec.key_size(), spec.value_size()};
  RecurrentVectors own;
  own.taps = cut(vectors.taps, channels, spec.taps, share);
  own.tap_biases = cut(vectors.tap_biases, channels, 1, share);
  own.rates = cut(vectors.rates, {spec.value_heads}, 1, share);
  own.decay_biases =
      cut(vectors.decay_biases, {spec.value_heads * spec.decays_in_head()}, 1, share);
  own.skips = cut(vectors.skips, {spec.value_heads}, 1, share);
  own.norm = cut(vectors.norm, {spec.value_size()}, 1, share);
  return own;
}

std::optional<std::string> find_undivided(const ModelSpec& spec, int count) {
  std::optional<std::string> found;
  const auto require = [&](int size, const char* what) {
    if (!found && size % count != 0) found = concat("its ", size, " ", what);
  };
  for (int index = 0; index < spec.layer_count(); ++index) {
    const LayerSpec& layer = spec.layers[index];
    if (layer.experts()) require(layer.experts()->routing.experts, "experts");
    if (!splits_heads(spec, index)) continue;
    if (layer.latent()) {
      require(layer.latent()->absorbed.heads, "heads");
    } else if (layer.attention()) {
      require(layer.attention()->kv_heads, "KV heads");
    } else if (layer.recurrent()) {
      require(layer.recurrent()->key_heads, "recurrent key heads");
    }
  }
  return found;
}

}  // namespace reasoning_core::cuda
