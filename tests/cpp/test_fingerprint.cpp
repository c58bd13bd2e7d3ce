// The fingerprint names stored pages. It must notice every change to a model, and never change
// for a model that a release could run.
#include <fstream>
#include <set>

#include "conformance.h"
#include "model/fingerprint.h"
#include "nudged_tensors.h"

namespace reasoning_core::test {
namespace {

ModelSpec spec_of_family(const std::string& model_type, const std::string& more = "") {
  const TemporaryFolder folder;
  std::ofstream(folder.path / "config.json")
      << R"({"vocab_size": 20, "hidden_size": 16, "intermediate_size": 24, "head_dim": 4,
             "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2,)"
      << more << R"("model_type": ")" << model_type << R"("})";
  return read_model_spec(folder.path / "config.json");
}

ModelSpec spec_of_mixture() {
  TinyModel model(8, 1, 1, 2, DType::kF32, false, 20);
  model.make_mixture();
  return model.spec;
}

// The first eight bytes are plenty to tell fingerprints apart.
std::uint64_t short_fingerprint(const ModelSpec& spec, const TensorSource& source) {
  ThreadPool pool(1);
  const Digest digest = fingerprint(spec, find_weights(spec, source), pool, {});
  std::uint64_t start = 0;
  for (int i = 0; i < 8; ++i) start = start << 8 | digest[i];
  return start;
}

constexpr const char* kBiases = R"("attention_bias": true, "mlp_bias": true,)";

TEST_CASE("a model keeps the fingerprint that it had in disk cache 1 and remote page 1") {
  const RandomTensors tensors(1);
  CHECK(short_fingerprint(spec_of_family("llama"), tensors) == 0xf2e84ce6633b4522);
  CHECK(short_fingerprint(spec_of_family("llama", kBiases), tensors) == 0x754a250e5a538744);
  CHECK(short_fingerprint(spec_of_family("qwen2"), tensors) == 0xe56dce589572d957);
  CHECK(short_fingerprint(spec_of_family("qwen3", kBiases), tensors) == 0x7db47e2924f78666);
  CHECK(short_fingerprint(spec_of_family("smollm3"), tensors) == 0xb46ba7252373baf4);
}

TEST_CASE("one bit of any tensor that a family loads changes the fingerprint") {
  for (const ModelSpec& spec :
       {spec_of_family("qwen3", kBiases), spec_of_family("phi3"),
        spec_of_family("smollm3", kBiases), model_of_unlike_layers().spec, spec_of_mixture()}) {
    const NudgedTensors plain(1, "");
    const std::uint64_t usual = short_fingerprint(spec, plain);
    REQUIRE(plain.asked_for.size() > 20);
    for (const std::string& name : plain.asked_for) {
      INFO(name);
      CHECK(short_fingerprint(spec, NudgedTensors(1, name)) != usual);
    }
  }
}

TEST_CASE("each setting of a later layer, and each multiplier, changes the fingerprint") {
  using Change = void (*)(ModelSpec&);
  const std::vector<Change> changes{
      [](ModelSpec&) {}, [](ModelSpec& spec) { spec.embedding_multiplier = 2; },
      [](ModelSpec& spec) { spec.logit_multiplier = 2; },
      [](ModelSpec& spec) { spec.layers[2].residual_multiplier = 2; },
      [](ModelSpec& spec) { spec.layers[3].residual_multiplier = 2; },
      [](ModelSpec& spec) { spec.layers[2].attention()->query_multiplier = 2; },
      [](ModelSpec& spec) { spec.layers[2].attention()->window = 9000; },
      [](ModelSpec& spec) { spec.layers[2].attention()->rope.reset(); },
      [](ModelSpec& spec) { spec.layers[2].attention()->rope->magnitude = 2; },
      [](ModelSpec& spec) { spec.layers[2].attention()->rope->frequencies.pop_back(); },
      // The same tensors, cut into other heads.
      [](ModelSpec& spec) { spec.layers[2].mixer = tiny_attention(2, 1, 8, false); }};
  std::set<std::uint64_t> seen;
  for (const Change change : changes) {
    ModelSpec spec = spec_of_family("llama");
    change(spec);
    CHECK(seen.insert(short_fingerprint(spec, RandomTensors(1))).second);
  }
}

TEST_CASE("each setting of routing and of latent attention changes the fingerprint") {
  using Change = void (*)(RoutingSpec&, LatentAttentionSpec&);
  const std::vector<Change> changes{
      [](auto&, auto&) {},
      [](auto& routing, auto&) { routing.chosen = 2; },
      [](auto& routing, auto&) { routing.scoring = RoutingSpec::Scoring::kSoftmax; },
      [](auto& routing, auto&) { routing.groups = 3; },
      [](auto& routing, auto&) { routing.kept_groups = 3; },
      [](auto& routing, auto&) { routing.scale = 1; },
      [](auto& routing, auto&) { routing.normalise = false; },
      [](auto&, auto& latent) { latent.interleaved_rope = false; },
      [](auto&, auto& latent) { latent.norm_epsilon = 1; },
      [](auto&, auto& latent) { latent.absorbed.query_multiplier = 1; },
      [](auto&, auto& latent) { latent.absorbed.rope->magnitude = 1; }};
  std::set<std::uint64_t> seen;
  for (const Change change : changes) {
    ModelSpec spec = spec_of_mixture();
    change(spec.layers[0].experts()->routing, *spec.layers[0].latent());
    CHECK(seen.insert(short_fingerprint(spec, RandomTensors(1))).second);
  }
}

}  // namespace
}  // namespace reasoning_core::test
