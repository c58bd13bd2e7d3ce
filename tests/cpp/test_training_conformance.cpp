// What a trainer needs from every backend: new weights, sleep, processed log-probabilities and the
// experts that were chosen.
#include <cstring>
#include <set>

#include "conformance.h"

namespace reasoning_core::test {
namespace {

Output sample_from(Engine& engine) { return generate(engine, some_tokens(35), for_tokens(3)); }

// The rounding of a backend's logits is its own, so the textbook method starts from those.
void check_processed(const Node& node, Engine& engine, const SamplingOptions& sampling) {
  RunOptions options = for_tokens(1);
  options.sampling = sampling;
  options.top_logprobs = 12;
  const Output raw = start(engine, node, options).node().output();
  options.logprobs_mode = LogprobsMode::kProcessed;
  const Output output = start(engine, node, options).node().output();
  CHECK(output.tokens == raw.tokens);

  std::vector<float> logits = node.next_logprobs().values();
  logits.resize(256);  // The vocabulary has no token for the rows after these.
  for (const auto& [token, bias] : sampling.logit_bias) logits[token] += bias;
  Doubles shares(logits.size());
  shares[std::ranges::max_element(logits) - logits.begin()] = 1;
  if (sampling.temperature > 0) shares = filtered(logits, sampling);
  CHECK(output.logprobs[0] == doctest::Approx(std::log(shares[output.tokens[0]])).epsilon(1e-4));
  Doubles sorted = shares;
  std::ranges::sort(sorted, std::greater());
  REQUIRE(output.top_logprobs[0].size() == 12);
  for (int rank = 0; const auto [token, logprob] : output.top_logprobs[0]) {
    CHECK(std::exp(logprob) == doctest::Approx(sorted[rank++]).epsilon(1e-5));
    CHECK((logprob == -INFINITY) == (token >= 256 || shares[token] == 0));
  }
}

TEST_CASE("processed log-probabilities are those of the distribution that was sampled") {
  std::vector<SamplingOptions> cases(7);
  cases[0].temperature = 0.7F;
  cases[1].temperature = 0;
  cases[2].top_k = 9;
  cases[3].top_p = 0.4F;
  cases[4].top_p = 0.001F;
  cases[5].min_p = 0.3F;
  cases[6] = {
      .temperature = 1.7F, .top_k = 60, .top_p = 0.3F, .min_p = 0.05F, .logit_bias = {{7, 3}}};
  const TinyModel model(24, 2, 1, 8, DType::kBf16, false);
  for (const Target& target : targets()) {
    Engine engine = model.engine(target);
    const Node root = engine.open_tree(some_tokens(3)).node();
    for (std::size_t i = 0; i < cases.size(); ++i) {
      INFO(target.name, ", case ", i);
      check_processed(root, engine, cases[i]);
    }
  }
}

TEST_CASE("new weights and sleep give the bits of a new engine") {
  TinyModel model(24, 2, 1, 8, DType::kBf16, true);
  SUBCASE("a hybrid") { model.make_hybrid(true); }
  in_each_precision(model, false);
  TinyModel other = model;
  other.weights = find_weights(model.spec, RandomTensors(99, DType::kF32));
  const Target target = targets().front();
  Engine engine = model.engine(target);
  Engine fresh = other.engine(target);
  const Output before = sample_from(engine);
  const Output after = sample_from(fresh);
  REQUIRE(before.logprobs != after.logprobs);

  engine.sleep();
  engine.wake();
  check_same(sample_from(engine), before);
  core_of(engine).replace_weights({.weights = &other.weights});
  check_same(sample_from(engine), after);
  CHECK(engine.info().arithmetic_id == fresh.info().arithmetic_id);
  CHECK(engine.info().weight_bytes == fresh.info().weight_bytes);
  engine.sleep(false);
  CHECK(error_of([&] { engine.wake(); }) == ErrorCode::kState);
  core_of(engine).replace_weights({.weights = &model.weights});
  engine.wake();
  const Output again = sample_from(engine);
  check_same(again, before);
  CHECK(again.weight_versions == std::vector{2, 2, 2});
}

TEST_CASE("the experts that are reported are the same however a position was computed") {
  TinyModel model(24, 2, 1, 8, DType::kBf16, false);
  model.make_mixture();
  model.spec.layers.push_back({Absent{}, MlpSpec{.size = 9}});
  model.spec.embedding_multiplier = 100;  // The token then decides the second layer's choice.
  model.set_layers(model.spec.layers);
  // The selection bias leaves the first layer only these experts, in this order.
  std::vector<float> bias(12);
  bias[7] = 30;
  bias[1] = 20;
  bias[6] = 10;
  std::get<ExpertsWeights>(model.weights.layers[0].feed_forward).selection_bias =
      Tensor{DType::kF32, 1, 12, [=](std::uint64_t offset, std::size_t bytes, void* out) {
               std::memcpy(out, &bias[offset / sizeof(float)], bytes);
             }};
  RunOptions options = for_tokens(4);
  options.routed_experts = true;
  for (const Target& target : targets()) {
    INFO(target.name);
    Engine engine = model.engine(target, 1, 5);
    const Output output = generate(engine, some_tokens(9), options);
    check_same(output, generate(engine, some_tokens(9), for_tokens(4)));
    std::vector<float> all(output.prompt_routed_experts.ids.begin(),
                           output.prompt_routed_experts.ids.end());
    all.insert(all.end(), output.routed_experts.ids.begin(), output.routed_experts.ids.end());
    REQUIRE(all.size() == (8 + 4) * 3 * 3);
    CHECK(all ==
          engine.open_tree(joined(some_tokens(9), output.tokens)).node().routed_experts().values());
    std::set<float> seconds;
    for (auto at = all.begin(); at != all.end(); at += 9) {
      CHECK(std::vector(at, at + 3) == std::vector<float>{7, 1, 6});
      CHECK((at[3] != at[4] && std::min(at[3], at[4]) >= 0));
      CHECK(std::vector(at + 5, at + 9) == std::vector<float>(4, RoutedExperts::kNone));
      seconds.insert(at[3]);
    }
    CHECK(seconds.size() > 1);
  }
}

}  // namespace
}  // namespace reasoning_core::test
