// These bindings let `reasoning-core train-draft` record features and read them back. Features are
// the target model's hidden states that an EAGLE-3 head takes as input.
#include "base/fail.h"
#include "base/hash.h"
#include "base/numeric.h"
#include "bindings/bindings.h"
#include "engine/core.h"
#include "model/checkpoint.h"
#include "model/checkpoint_tensors.h"
#include "model/eagle.h"
#include "model/folder.h"

namespace reasoning_core::python {
namespace {

using py::literals::operator""_a;

// A head's one layer is dense and has ordinary attention. Each of its two parts takes the shape of
// the model's first part of that kind, or a usual shape if there is none.
AttentionSpec attention_for_head(const ModelSpec& spec) {
  for (const LayerSpec& layer : spec.layers) {
    if (const auto* attention = std::get_if<AttentionSpec>(&layer.mixer)) return *attention;
    if (const LatentAttentionSpec* latent = layer.latent()) {
      const int heads = latent->absorbed.heads;
      return {.heads = heads,
              .kv_heads = heads % 8 == 0 ? heads / 8 : 1,
              .head_dim = 2 * latent->rotary_dim()};
    }
  }
  return {.heads = std::max(1, spec.hidden_size / 128), .kv_heads = 1, .head_dim = 128};
}

int mlp_size_for_head(const ModelSpec& spec) {
  for (const LayerSpec& layer : spec.layers) {
    if (const auto* mlp = std::get_if<MlpSpec>(&layer.feed_forward)) return mlp->size;
    if (const ExpertsSpec* experts = layer.experts())
      return experts->routing.chosen * experts->size + experts->shared_size;
  }
  return 4 * spec.hidden_size;
}

py::dict record_features(Engine& engine, int positions) {
  EngineCore& core = core_of(engine);
  const ModelSpec& spec = core.model().spec;
  const auto lock = core.lock_for_work();
  if (positions < 1 || core.speculator().model_cache() || core.speculator().features())
    fail(ErrorCode::kState, "features are recorded once, by an engine without a draft model");
  core.speculator().set_features(std::make_unique<draft::FeatureStore>(
      usual_feature_layers(spec), spec.hidden_size, positions));
  const AttentionSpec attention = attention_for_head(spec);
  return py::dict("hidden_size"_a = spec.hidden_size,
                  "intermediate_size"_a = mlp_size_for_head(spec),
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
  return to_bytearray(values);
}

// Returns a checkpoint's output matrix, or else its embeddings, as floats:
// [vocab_size][hidden_size].
py::bytearray read_token_matrix(const std::string& folder, bool outputs) {
  const ModelSpec spec = read_model_spec(find_config(folder));
  const Weights weights = find_weights(spec, *open_tensors(folder, spec));
  const Tensor& matrix = (outputs && weights.head ? *weights.head : weights.embedding).weight;
  py::bytearray bytes(nullptr, sizeof(float) * matrix.rows * matrix.columns);
  matrix.read_rows_as_floats(0, matrix.rows,
                             reinterpret_cast<float*>(PyByteArray_AsString(bytes.ptr())));
  return bytes;
}

}  // namespace

void bind_training(py::module_& module) {
  module.def("record_features", &record_features);
  module.def("read_token_matrix", &read_token_matrix);
  module.def("features_of", &features_of);
}

}  // namespace reasoning_core::python
