// The Backend contract for experts and latent attention. test_conformance.cpp checks that their
// bits do not depend on the batch, and this file that they are right.
#include "backend/attention_plan.h"
#include "backend/load_plan.h"
#include "conformance.h"

namespace reasoning_core::test {
namespace {

// Where the choice of experts is closer than this, rounding may fairly change it.
constexpr double kClearMargin = 0.004;

std::vector<float> scores_on(const Target& target, const TinyModel& model, const Tokens& tokens) {
  Engine engine = model.engine(target, 2, 150);
  const Node first = engine.open_tree(std::span(tokens).first(1)).node();
  return first.score(std::span(tokens).subspan(1)).values();
}

// Returns the sorted errors of the scores, at the positions where the choice of experts is clear.
Doubles errors_against(const ReferenceOutput& reference, const std::vector<float>& scores,
                       const Tokens& tokens) {
  Doubles errors;
  for (std::size_t i = 0; i < scores.size(); ++i) {
    if (reference.margins[i] < kClearMargin) continue;
    errors.push_back(largest_gap({&scores[i], 1}, {reference.logprobs[i][tokens[i + 1]]}));
  }
  REQUIRE(errors.size() > scores.size() / 3);
  std::ranges::sort(errors);
  return errors;
}

// Experts must be in the last layer alone, so that a close choice affects only its own position.
void check_layers(int hidden, const std::vector<LayerSpec>& layers, int length) {
  TinyModel model(hidden, 1, 1, 2, DType::kBf16, true);
  model.set_layers(layers);
  const Tokens tokens = some_tokens(length);
  const ReferenceOutput reference = run_reference(model.spec, model.weights, tokens);
  for (const Target& target : targets()) {
    INFO(target.name, ", hidden size ", hidden);
    CHECK(errors_against(reference, scores_on(target, model, tokens), tokens).back() <
          target.tolerance);
  }
}

TEST_CASE("latent attention matches a float64 model that does not absorb, on ragged shapes") {
  const MlpSpec mlp{.size = 9};
  check_layers(
      37, {{tiny_latent(3, 22, 6, 9, 13, true), mlp}, {tiny_latent(1, 2, 2, 1, 1, false), mlp}},
      kSpanTokens + 41);
  check_layers(40, {{tiny_latent(2, 512, 64, 128, 128, true), mlp}}, 70);
  check_layers(41, {{tiny_latent(5, 290, 34, 70, 150, false), mlp}}, 40);
  check_layers(30, {{tiny_latent(70, 16, 4, 4, 4, false), mlp}}, 35);  // Several groups of heads.
}

TEST_CASE("each kind of routing matches a float64 model, on ragged shapes") {
  const AttentionSpec attention = tiny_attention(2, 1, 8, false);
  const auto check = [&](int hidden, const ExpertsSpec& experts, int length) {
    check_layers(hidden, {{attention, experts, 0.7F}}, length);
  };
  check(37, grouped_experts(21), 150);
  check(64, {.routing = {.experts = 5, .chosen = 2}, .size = 130}, 150);
  check(33, {.routing = {.experts = 3, .chosen = 3, .normalise = true}, .size = 8}, 70);
  check(34, {.routing = {.experts = 1, .chosen = 1}, .size = 8, .shared_size = 8}, 5);
  ExpertsSpec many = grouped_experts(4);
  many.routing.experts = 70;
  many.routing.groups = 35;
  check(20, many, 30);
}

TEST_CASE("the comparison would notice a wrong router, bias, scale, group, norm or RoPE") {
  TinyModel model(40, 1, 1, 2, DType::kBf16, true);
  model.set_layers({{tiny_latent(3, 22, 6, 9, 13, true), grouped_experts(21)}});
  // A random bias is so uneven that the best experts would always be in the best groups.
  auto& experts = std::get<ExpertsWeights>(model.weights.layers[0].feed_forward);
  experts.selection_bias = RandomTensors(1).get("", {1, 300}).some_columns(0, 12);
  const Tokens tokens = some_tokens(60);
  const std::vector<float> scores = scores_on(targets().front(), model, tokens);
  using Change = void (*)(RoutingSpec&, LatentAttentionSpec&);
  const std::vector<Change> changes{
      [](auto& routing, auto&) { routing.scoring = RoutingSpec::Scoring::kSoftmax; },
      [](auto& routing, auto&) { routing.selection_bias = false; },
      [](auto& routing, auto&) { routing.scale = 1; },
      [](auto& routing, auto&) { routing.normalise = false; },
      [](auto& routing, auto&) { routing.kept_groups = 4; },
      [](auto&, auto& latent) { latent.interleaved_rope = false; },
      [](auto&, auto& latent) { latent.norm_epsilon = 1; },
      [](auto&, auto& latent) { latent.absorbed.query_multiplier *= 0.5F; }};
  for (const Change& change : changes) {
    INFO("change ", &change - changes.data());
    ModelSpec wrong = model.spec;
    change(wrong.layers[0].experts()->routing, *wrong.layers[0].latent());
    CHECK(errors_against(run_reference(wrong, model.weights, tokens), scores, tokens).back() > 0.1);
  }
}

TEST_CASE("experts and latent attention work in every format of weights and of KV") {
  const Tokens tokens = some_tokens(40);
  const auto check = [&](const std::vector<Scheme>& schemes, Precision weights, Precision kv) {
    TinyModel model(70, 1, 1, 2, DType::kBf16, true);
    model.make_mixture();
    model.publish(schemes);
    model.options.weights = weights;
    model.options.kv_dtype = kv;
    const ReferenceOutput reference =
        run_reference(model.spec, as_rounded(model.weights, weights), tokens);
    // Under `weights` the CPU rounds the activations to 8 bits.
    const bool coarse = weights != Precision::kAuto || kv != Precision::kAuto;
    for (const Target& target : targets()) {
      INFO(target.name, ", ", schemes.size(), " schemes, weights ", static_cast<int>(weights));
      const Doubles errors = errors_against(reference, scores_on(target, model, tokens), tokens);
      CHECK(errors[errors.size() * 3 / 4] < (coarse ? 0.05 : target.tolerance / 2));
    }
  };
  check({}, Precision::kInt8, Precision::kAuto);
  check({}, Precision::kInt4, Precision::kAuto);
  check({}, Precision::kAuto, Precision::kInt8);
  check(published_schemes(), Precision::kAuto, Precision::kAuto);
  for (const Scheme& scheme : published_schemes())
    check({scheme}, Precision::kAuto, Precision::kAuto);
}

TEST_CASE("no token is dropped when all choose the same experts, and a tie goes to the lower id") {
  TinyModel model(24, 1, 1, 2, DType::kBf16, true);
  model.set_layers({{tiny_attention(1, 1, 8, false), grouped_experts(10)}});
  auto& experts = std::get<ExpertsWeights>(model.weights.layers[0].feed_forward);
  fill(experts.router.weight, 0);
  fill(*experts.selection_bias, -3);
  const Tokens tokens = some_tokens(200);
  ReferenceOutput reference = run_reference(model.spec, model.weights, tokens);
  std::ranges::fill(reference.margins, 1);
  for (const Target& target : targets()) {
    INFO(target.name);
    CHECK(errors_against(reference, scores_on(target, model, tokens), tokens).back() <
          target.tolerance);
  }
}

TEST_CASE(
    "a latent, a rotary key or a router that is not finite fails only the runs that meet it") {
  TinyModel model(16, 1, 1, 2, DType::kBf16, true);
  model.make_mixture();
  auto& latent = std::get<LatentAttentionWeights>(model.weights.layers[0].mixer);
  bool all_fail = true;
  SUBCASE("a rotary key beyond float16") { fill(*latent.latent.bias, 2e5F); }
  SUBCASE("a latent beyond float16") { fill(latent.latent_norm, 2e5F); }
  SUBCASE("a router's input") { fill(*model.weights.layers[0].feed_forward_norm, NAN); }
  SUBCASE("one token's embedding") {
    all_fail = false;
    Tensor& table = model.weights.embedding.weight;
    const Tensor plain = table;
    // Token 7's is all zeros, which a norm without an epsilon turns into NaN.
    model.spec.norm_epsilon = 0;
    table.read = [=](std::uint64_t offset, std::size_t bytes, void* out) {
      plain.read(offset, bytes, out);
      for (std::size_t i = 0; i < bytes; ++i) {
        if ((offset + i) / plain.row_bytes() == 7) static_cast<char*>(out)[i] = 0;
      }
    };
  }
  for (const Precision precision : {Precision::kAuto, Precision::kInt8}) {
    model.options.kv_dtype = precision;
    for (const Target& target : targets()) {
      INFO(target.name);
      Engine engine = model.engine(target);
      const std::vector<Prompt> prompts{{{1, 2, 7, 3}}, {{1, 2, 4, 3}}};
      const std::vector<Run> runs = engine.generate(prompts, for_tokens(1));
      CHECK(error_of([&] { runs[0].node(); }) == ErrorCode::kInternal);
      CHECK(error_of([&] { runs[1].node(); }).has_value() == all_fail);
    }
  }
}

}  // namespace
}  // namespace reasoning_core::test
