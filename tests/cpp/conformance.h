// What test_conformance.cpp needs from a backend. Each test program gives its own targets().
#pragma once

#include <cmath>
#include <functional>

#include "model/checkpoint.h"
#include "model/costs.h"
#include "model/mtp.h"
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

// The emulator takes minutes over the longest cases, so it runs them only in `make test-full`.
inline bool has_time() {
  return !targets().front().name.starts_with("emulated") || seed_count(1) > 1;
}

// The extras are biases, norms of the queries and keys, and a RoPE that also scales.
inline AttentionSpec tiny_attention(int heads, int kv_heads, int head_dim, bool extras) {
  Rope rope{.frequencies = {}, .magnitude = extras ? 1.1F : 1};
  for (int pair = 0; pair < head_dim / 2; ++pair)
    rope.frequencies.push_back(std::pow(0.6F, static_cast<float>(pair)));
  return {.heads = heads,
          .kv_heads = kv_heads,
          .head_dim = head_dim,
          .qkv_bias = extras,
          .output_bias = extras,
          .qk_norm = extras,
          .rope = rope};
}

// The extras are biases, a bottleneck for the queries, and a RoPE that interleaves and scales.
inline LatentAttentionSpec tiny_latent(int heads, int latent_dim, int rotary_dim, int plain_dim,
                                       int value_dim, bool extras) {
  LatentAttentionSpec spec{.absorbed = tiny_attention(heads, 1, rotary_dim, extras),
                           .query_rank = extras ? 19 : 0,
                           .plain_dim = plain_dim,
                           .value_dim = value_dim,
                           .input_bias = extras,
                           .interleaved_rope = extras,
                           .norm_epsilon = extras ? 0.1F : 1e-6F};
  AttentionSpec& absorbed = spec.absorbed;
  absorbed.qkv_bias = absorbed.qk_norm = false;
  absorbed.head_dim = latent_dim + rotary_dim;
  absorbed.latent_dim = latent_dim;
  absorbed.query_multiplier =
      std::sqrt(static_cast<float>(absorbed.head_dim) / static_cast<float>(plain_dim + rotary_dim));
  return spec;
}

// This attention has sinks and gates too.
inline AttentionSpec tiny_windowed(int heads, int kv_heads, int head_dim, int window) {
  AttentionSpec spec = tiny_attention(heads, kv_heads, head_dim, true);
  spec.window = window;
  spec.gated = spec.sinks = true;
  return spec;
}

// Mamba2 gets its biases, and limits to its time step.
inline RecurrentSpec tiny_recurrent(RecurrentSpec::Kind kind, int key_heads, int value_heads,
                                    int key_dim, int value_dim, int taps = 4) {
  RecurrentSpec spec{kind, key_heads, value_heads, key_dim, value_dim, taps};
  if (spec.has_delta_rule()) return spec;
  spec.convolution_bias = spec.projection_bias = true;
  spec.least_step = 0.9F;
  spec.largest_step = 2.5F;
  return spec;
}

// These experts have all that DeepSeek's have.
inline ExpertsSpec grouped_experts(int size) {
  return {.routing = {.experts = 12,
                      .chosen = 3,
                      .scoring = RoutingSpec::Scoring::kSigmoid,
                      .groups = 4,
                      .kept_groups = 2,
                      .scale = 1.6F,
                      .selection_bias = true,
                      .normalise = true},
          .size = size,
          .shared_size = size + 5};
}

// There is one of these for each format that only published checkpoints have, and for each size of
// group that the kernels treat differently.
inline std::vector<Scheme> published_schemes() {
  return {{CodeType::kInt4, 1, 32},       {CodeType::kInt4, 1, 64, true}, {CodeType::kInt8},
          {CodeType::kInt8, 1, 32, true}, {CodeType::kFp8, 1, 128},       {CodeType::kFp8},
          {CodeType::kFp4, 1, 32},        {CodeType::kFp4, 1, 16}};
}

struct TinyModel {
  TinyModel(int hidden, int heads, int kv_heads, int head_dim, DType dtype, bool extras,
            int vocab_size = 259) {
    spec.architecture = "LlamaForCausalLM";
    spec.vocab_size = vocab_size;
    spec.hidden_size = hidden;
    spec.context_length = 4096;
    spec.norm_epsilon = 1e-5F;
    spec.tied_embeddings = !extras;
    spec.layers.assign(2, {tiny_attention(heads, kv_heads, head_dim, extras),
                           MlpSpec{.size = hidden + 13, .bias = extras}});
    if (extras) spec.layers[1].attention()->rope.reset();
    weights = find_weights(spec, RandomTensors(hidden, dtype));
  }

  void set_layers(std::vector<LayerSpec> layers) {
    spec.layers = std::move(layers);
    weights = find_weights(spec, RandomTensors(spec.hidden_size));
  }

  // Gives the model experts of two kinds, and latent attention beside the ordinary kind.
  void make_mixture() {
    AttentionSpec ordinary = tiny_attention(2, 2, 8, true);
    ordinary.qk_norm_spans_heads = true;
    set_layers({{tiny_latent(2, 20, 6, 10, 12, true), grouped_experts(21)},
                {ordinary, ExpertsSpec{.routing = {.experts = 5, .chosen = 2}, .size = 34}, 0.8F}});
  }

  // Gives the model recurrent layers of each kind, and attention with or without a window.
  void make_hybrid(bool has_window) {
    using Kind = RecurrentSpec::Kind;
    const MlpSpec mlp{.size = 11};
    set_layers({{tiny_attention(2, 1, 8, false), mlp},
                {tiny_recurrent(Kind::kGatedDelta, 1, 2, 8, 8), Absent{}},
                {tiny_recurrent(Kind::kKda, 1, 1, 6, 6, 3), mlp},
                {tiny_recurrent(Kind::kMamba2, 1, 1, 4, 8, 2), Absent{}}});
    if (!has_window) return;
    spec.layers.push_back({tiny_windowed(2, 1, 8, 45), Absent{}});
    set_layers(spec.layers);
  }

  MtpHead random_mtp_head() const {
    ModelSpec declaring = spec;
    declaring.mtp_layer = spec.layers.front();
    return find_mtp_head(declaring, weights, RandomTensors(2));
  }

  // Replaces the matrices with quantised ones, each in one of the schemes.
  void publish(const std::vector<Scheme>& schemes) {
    weights = find_weights(spec, RandomTensors(spec.hidden_size, DType::kBf16, schemes));
  }

  AttentionWeights& attention(int layer) {
    return std::get<AttentionWeights>(weights.layers[layer].mixer);
  }
  MlpWeights& mlp(int layer) { return std::get<MlpWeights>(weights.layers[layer].feed_forward); }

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

// Makes the test that calls this run once for each kind of weights and KV, with the model as it is
// and as a mixture. Unless `all` is set, it runs only for the plainest and the most mixed.
inline void in_each_precision(TinyModel& model, bool all = true) {
  SUBCASE("16-bit") {}
  SUBCASE("experts and latent attention, published and in int4, with int8 KV") {
    model.make_mixture();
    model.publish(published_schemes());
    model.options.weights = Precision::kInt4;
    model.options.kv_dtype = Precision::kInt8;
  }
  if (!all) return;
  SUBCASE("int8") { model.options.weights = model.options.kv_dtype = Precision::kInt8; }
  SUBCASE("int4") { model.options.weights = Precision::kInt4; }
  SUBCASE("published, with int8 KV that lacks its keys' bias") {
    for (LayerSpec& layer : model.spec.layers) {
      if (!layer.attention()) continue;
      layer.attention()->qk_norm = false;
      layer.attention()->qkv_bias = true;
    }
    model.publish(published_schemes());
    model.options.kv_dtype = Precision::kInt8;
  }
  SUBCASE("experts and latent attention") { model.make_mixture(); }
}

// No two of its layers agree: in their parts, heads, RoPE, width or multipliers.
inline TinyModel model_of_unlike_layers() {
  TinyModel model(45, 4, 1, 80, DType::kBf16, true);
  AttentionSpec partial = tiny_attention(3, 3, 24, true);
  partial.rope->frequencies = {0.9F, 0.2F, 0.03F, 0.001F};
  partial.query_multiplier = 1.7F;
  model.spec.layers = {model.spec.layers[0],
                       {Absent{}, MlpSpec{.size = 150, .bias = false}, 0.5F},
                       {partial, Absent{}, 0.7F},
                       {tiny_attention(6, 2, 8, false), MlpSpec{.size = 9, .bias = true}, 1.3F}};
  model.spec.embedding_multiplier = 3;
  model.spec.logit_multiplier = 0.8F;
  model.weights = find_weights(model.spec, RandomTensors(3));
  return model;
}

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
