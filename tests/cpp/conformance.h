// What test_conformance.cpp needs from a backend. Each test program gives its own targets().
#pragma once

#include <cmath>
#include <functional>

#include "model/random_tensors.h"
#include "reference_model.h"
#include "support.h"

namespace reasoning_core::test {

struct Target {
  std::string name;
  double tolerance;  // Of a tiny model's log-probabilities, against float64.
  std::function<std::unique_ptr<Backend>(const ModelSpec&, const Weights&, const EngineOptions&,
                                         int pages)>
      make;
};

std::vector<Target> targets();

struct TinyModel {
  TinyModel(int hidden, int heads, int kv_heads, int head_dim, DType dtype, bool extras,
            int vocab_size = 259) {
    spec.vocab_size = vocab_size;
    spec.hidden_size = hidden;
    spec.mlp_size = hidden + 13;
    spec.layers = 2;
    spec.heads = heads;
    spec.kv_heads = kv_heads;
    spec.head_dim = head_dim;
    spec.context_length = 4096;
    spec.norm_epsilon = 1e-5F;
    spec.tied_embeddings = !extras;
    spec.qkv_bias = spec.output_bias = spec.mlp_bias = spec.qk_norm = extras;
    spec.layer_has_rope = {true, !extras};
    spec.rope.magnitude = extras ? 1.1F : 1;
    for (int pair = 0; pair < head_dim / 2; ++pair) {
      spec.rope.frequencies.push_back(std::pow(0.6F, static_cast<float>(pair)));
    }
    weights = find_weights(spec, RandomTensors(hidden, dtype));
  }

  std::unique_ptr<Backend> backend(const Target& target, int pages) const {
    return target.make(spec, weights, options, pages);
  }

  Engine engine(std::unique_ptr<Backend> backend, const EngineOptions& chosen) const {
    auto storage = open_storage(*backend, spec, weights, chosen);
    return Engine(EngineCore::create({spec, byte_vocabulary(spec.vocab_size), {}},
                                     std::move(backend), chosen, std::move(storage)));
  }

  Engine engine(const Target& target, int threads = 1, int chunk = 128, int pages = 64) const {
    EngineOptions chosen = options;
    chosen.threads = threads;
    chosen.prefill_chunk = chunk;
    return engine(target.make(spec, weights, chosen, pages), chosen);
  }

  ModelSpec spec;
  Weights weights;
  EngineOptions options;
};

inline void fill(Tensor& tensor, float value) {
  tensor.dtype = DType::kF32;
  tensor.read = [=](std::uint64_t /*offset*/, std::size_t bytes, void* out) {
    std::fill_n(static_cast<float*>(out), bytes / sizeof(float), value);
  };
}

// NaN counts as infinitely far.
inline double largest_gap(std::span<const float> actual, const Doubles& expected) {
  REQUIRE(actual.size() == expected.size());
  double largest = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double gap = std::abs(actual[i] - expected[i]);
    largest = std::isnan(gap) ? INFINITY : std::max(largest, gap);
  }
  return largest;
}

}  // namespace reasoning_core::test
