// One model across several GPUs. On a machine with one GPU, all the shards are on that.
#include "cuda_target.h"
#include "model/eagle.h"

namespace reasoning_core::test {
namespace {

TEST_CASE("one, two and four shards give the same bits") {
  TinyModel model = model_to_split();
  SUBCASE("dense") {}
  SUBCASE("dense and published, with int8 KV and bfloat16 operands") {
    for (LayerSpec& layer : model.spec.layers) layer.attention()->qk_norm = false;
    model.publish(published_schemes());
    model.options.kv_dtype = Precision::kInt8;
    model.options.operands = OperandPrecision::kBfloat16;
  }
  SUBCASE("experts") { add_experts_to_split(model); }
  SUBCASE("hybrid") { add_recurrence_to_split(model); }
  SUBCASE("latent attention, beside layers that then keep all their heads") {
    model.set_layers({{tiny_latent(4, 20, 6, 10, 12, true), grouped_experts(21)},
                      {tiny_recurrent(RecurrentSpec::Kind::kKda, 3, 3, 16, 16, 3), Absent{}},
                      {tiny_windowed(3, 1, 48, 20), Absent{}}});
    model.publish(published_schemes());
  }
  const std::vector<float> expected = everything_from(model.engine(sharded_target(1)));
  CHECK(everything_from(model.engine(sharded_target(2))) == expected);
  CHECK(everything_from(model.engine(sharded_target(4))) == expected);
}

TEST_CASE("a drafting head gives the same bits in shards") {
  TinyModel model = model_to_split();
  ModelSpec spec;
  Weights weights;
  int width = model.spec.hidden_size;
  SUBCASE("EAGLE") {
    EagleConfig config{model.spec, model.spec.vocab_size, width, {}};
    config.spec.layers = {{tiny_attention(8, 4, 18, false), MlpSpec{.size = 90}}};
    const EagleHead head =
        find_eagle_head(config, RandomTensors(2), model.spec, model.weights.embedding);
    std::tie(spec, weights) = std::tie(head.spec, head.weights);
    width *= 3;
  }
  SUBCASE("MTP") {
    const MtpHead head = model.random_mtp_head();
    std::tie(spec, weights) = std::tie(head.spec, head.weights);
  }
  Step step;
  step.pages = {{0, -1}};
  step.rows = {{5, 0, 0, true}, {200, 1, 0, true}};
  step.inputs_are_features = true;
  for (int i = 0; i < 2 * width; ++i) step.inputs.push_back(std::sin(static_cast<float>(i)));
  Sample& sample = step.samples.emplace_back();
  sample.row = 1;
  sample.forced = 0;
  sample.all_logprobs = true;
  const auto logprobs_in = [&](int shards) {
    const auto backend = sharded_target(shards).make(spec, weights, model.options, 4);
    backend->launch(step);
    return backend->wait().samples.front().all_logprobs;
  };
  const std::vector<float> expected = logprobs_in(1);
  CHECK(count_of(expected) == spec.vocab_size);
  CHECK(logprobs_in(4) == expected);
}

TEST_CASE("pages saved under one number of shards are hits under another") {
  TinyModel model = model_to_split();
  SUBCASE("hybrid") { add_recurrence_to_split(model); }
  SUBCASE("latent") { model.set_layers({{tiny_latent(4, 20, 6, 10, 12, true), Absent{}}}); }
  const Tokens prompt = some_tokens(2 * kPageTokens + 5);
  Engine alone = model.engine(sharded_target(1));
  const Output expected = generate(alone, prompt, for_tokens(2));
  alone.close();
  for (const auto& [saving, loading] : {std::pair{4, 1}, {1, 4}}) {
    const TemporaryFolder folder;
    model.options.disk_cache = folder.path;
    Engine first = model.engine(sharded_target(saving));
    generate(first, prompt, for_tokens(1));
    first.close();
    Engine second = model.engine(sharded_target(loading));
    const Output output = generate(second, prompt, for_tokens(2));
    CHECK(output.usage.cached_tokens == 2 * kPageTokens);
    CHECK(output.logprobs == expected.logprobs);
  }
}

TEST_CASE("shards read their lanes of pages on the host, and keep their bits through sleep") {
  TinyModel model = model_to_split();
  const Tokens prompt = some_tokens(3 * kPageTokens + 5);
  Engine alone = model.engine(sharded_target(1));
  const Output expected = generate(alone, prompt, for_tokens(2));
  model.options.host_cache_bytes = 8 * alone.stats().page_bytes;
  Engine tight = model.engine(sharded_target(2), 1, 128, 2);
  tight.sleep();
  tight.wake();
  CHECK(generate(tight, prompt, for_tokens(2)).logprobs == expected.logprobs);
  CHECK(tight.stats().host_bytes > 0);
}

}  // namespace
}  // namespace reasoning_core::test
