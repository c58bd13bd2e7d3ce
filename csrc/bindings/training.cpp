// These bindings let `reasoning-core train-draft` record features and read them back. Features are
// the target model's hidden states that an EAGLE-3 head takes as input.
#include "base/fail.h"
#include "base/hash.h"
#include "base/numeric.h"
#include "bindings/bindings.h"
#include "engine/core.h"
#include "model/eagle.h"

namespace reasoning_core::python {
namespace {

using py::literals::operator""_a;

py::dict record_features(Engine& engine, int positions) {
  EngineCore& core = core_of(engine);
  const ModelSpec& spec = core.model().spec;
  const auto lock = core.lock_for_work();
  if (positions < 1 || core.speculator().model_cache() || core.speculator().features())
    fail(ErrorCode::kState, "features are recorded once, by an engine without a draft model");
  core.speculator().set_features(std::make_unique<draft::FeatureStore>(
      usual_feature_layers(spec), spec.hidden_size, positions));
  // The head's single layer has the same shape as the model's first layer.
  const AttentionSpec& attention = *spec.attentions().front();
  const auto& mlp = std::get<MlpSpec>(spec.layers.front().feed_forward);
  return py::dict("hidden_size"_a = spec.hidden_size, "intermediate_size"_a = mlp.size,
                  "num_attention_heads"_a = attention.heads,
                  "num_key_value_heads"_a = attention.kv_heads, "head_dim"_a = attention.head_dim,
                  "vocab_size"_a = spec.vocab_size, "rms_norm_eps"_a = spec.norm_epsilon);
}

// Returns floats of the shape [token][3 * hidden_size]. The path must be in the default namespace,
// and must have just been computed.
py::bytearray features_of(Engine& engine, const std::vector<Token>& tokens) {
  EngineCore& core = core_of(engine);
  std::vector<float> values;
  {
    const auto lock = core.lock_for_work();
    const draft::FeatureStore* store = core.speculator().features();
    const Cursor root = core.cache().open({});
    std::uint64_t hash = RadixTree::path_hash(root);
    core.cache().release(root, Release::kDiscard);
    for (const Token token : tokens) {
      hash = hash_step(hash, token);
      const auto features = store ? store->find(hash) : std::span<const float>();
      if (features.empty()) fail(ErrorCode::kState, "these features were not recorded");
      values.insert(values.end(), features.begin(), features.end());
    }
  }
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

}  // namespace

void bind_training(py::module_& module) {
  module.def("record_features", &record_features);
  module.def("features_of", &features_of);
}

}  // namespace reasoning_core::python
