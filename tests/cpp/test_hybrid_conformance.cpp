// The Backend contract for recurrent layers, windows, wide heads and the other parts of hybrids.
#include "backend/attention_plan.h"
#include "conformance.h"

namespace reasoning_core::test {
namespace {

using Kind = RecurrentSpec::Kind;
constexpr MlpSpec kMlp{.size = 9};

TinyModel model_of(int hidden, std::vector<LayerSpec> layers) {
  TinyModel model(hidden, 1, 1, 2, DType::kBf16, true);
  model.set_layers(std::move(layers));
  return model;
}

std::vector<float> hybrid_scores(const Target& target, const TinyModel& model,
                                 const Tokens& tokens) {
  Engine engine = model.engine(target, 2, 150, 400 + pages_for(count_of(tokens)));
  return engine.open_tree(std::span(tokens).first(1))
      .node()
      .score(std::span(tokens).subspan(1))
      .values();
}

Doubles reference_scores(const ModelSpec& spec, const Weights& weights, const Tokens& tokens) {
  const ReferenceOutput reference = run_reference(spec, weights, tokens);
  Doubles scores;
  for (std::size_t i = 1; i < tokens.size(); ++i)
    scores.push_back(reference.logprobs[i - 1][tokens[i]]);
  return scores;
}

void check_hybrid(const TinyModel& model, int length, double slack = 1) {
  const Tokens tokens = some_tokens(length);
  const Doubles expected = reference_scores(model.spec, model.weights, tokens);
  for (const Target& target : targets()) {
    INFO(target.name, ", hidden size ", model.spec.hidden_size);
    CHECK(largest_gap(hybrid_scores(target, model, tokens), expected) < slack * target.tolerance);
  }
}

TEST_CASE(
    "each kind of recurrent layer matches the plain recurrence in float64, on ragged shapes") {
  for (const Kind kind : {Kind::kGatedDelta, Kind::kKda, Kind::kMamba2}) {
    INFO("kind ", static_cast<int>(kind));
    check_hybrid(model_of(21, {{tiny_recurrent(kind, 2, 6, 10, 37), kMlp}}), 170);
    check_hybrid(model_of(22, {{tiny_recurrent(kind, 1, 1, 128, 64), kMlp}}), 70);
    check_hybrid(model_of(23, {{tiny_recurrent(kind, 1, 1, 256, 13, 8), kMlp},
                               {tiny_recurrent(kind, 1, 2, 11, 16, 1), kMlp}}),
                 40, 2);
  }
}

void check_long_text() {
  const Tokens tokens = some_tokens(16'001);
  for (const Kind kind : {Kind::kGatedDelta, Kind::kKda, Kind::kMamba2}) {
    TinyModel model = model_of(12, {{tiny_recurrent(kind, 1, 1, 16, 8), Absent{}}});
    model.spec.context_length = count_of(tokens);
    // The state then loses only a hundredth of itself on each page.
    fill(std::get<RecurrentWeights>(model.weights.layers[0].mixer).log_rates, -8.3F);
    const Doubles expected = reference_scores(model.spec, model.weights, tokens);
    const std::vector<float> scores = hybrid_scores(targets().front(), model, tokens);
    const auto median_gap_from = [&](std::size_t first) {
      Doubles gaps;
      for (std::size_t i = first; i < first + 2000; ++i)
        gaps.push_back(std::abs(scores[i] - expected[i]));
      std::ranges::sort(gaps);
      return gaps[gaps.size() / 2];
    };
    MESSAGE("kind ", static_cast<int>(kind), ": ", median_gap_from(0), " at first, and ",
            median_gap_from(14'000), " at last");
    CHECK(median_gap_from(14'000) < 1.3 * median_gap_from(0));
    CHECK(median_gap_from(14'000) < targets().front().tolerance / 10);
  }
}

TEST_CASE("a recurrent layer's error does not grow over 16,000 tokens") {
  if (has_time()) check_long_text();
}

TEST_CASE("windows of any size match a float64 model, with sinks and gates") {
  for (const int window : {1, 2, 32, 33, 77, 270}) {
    INFO("window ", window);
    check_hybrid(model_of(24, {{tiny_windowed(2, 1, 8, window), kMlp},
                               {tiny_attention(1, 1, 8, false), kMlp}}),
                 kSpanTokens + std::min(window, 60) + 20);
  }
  // Without full attention, the first layer's KV stays whole.
  check_hybrid(
      model_of(25, {{tiny_windowed(2, 2, 8, 40), kMlp}, {tiny_windowed(1, 1, 8, 70), kMlp}}), 150);
}

TEST_CASE("heads of 256 and 512 match a float64 model, in both formats of KV") {
  TinyModel model = model_of(26, {{tiny_windowed(4, 2, 256, 40), kMlp},
                                  {tiny_attention(2, 1, 512, true), kMlp},
                                  {tiny_attention(1, 1, 130, false), kMlp}});
  check_hybrid(model, 80);
  model.options.kv_dtype = Precision::kInt8;
  check_hybrid(model, 50, 12);
}

TEST_CASE("the other activations match a float64 model, whether or not the gate lies apart") {
  const Activation clamped{.slope = 1.7F, .limit = 0.8F, .up_offset = 1};
  for (const Activation& activation : {clamped, kGelu, kSquaredRelu}) {
    const ExpertsSpec experts{.routing = {.experts = 3, .chosen = 3},
                              .size = 20,
                              .shared_size = 7,
                              .activation = activation,
                              .gates_shared = true};
    TinyModel model = model_of(
        64, {{tiny_attention(1, 1, 8, false), MlpSpec{40, true, activation}}, {Absent{}, experts}});
    check_hybrid(model, 9);
    model.publish(published_schemes());
    check_hybrid(model, 9, 2);
  }
}

TEST_CASE("the comparison would notice a wrong decay, convolution, window edge or sink") {
  const Tokens tokens = some_tokens(100);
  const auto check = [&](const LayerSpec& layer, const std::function<void(TinyModel&)>& spoil) {
    TinyModel model = model_of(24, {layer});
    const std::vector<float> scores = hybrid_scores(targets().front(), model, tokens);
    spoil(model);
    CHECK(largest_gap(scores, reference_scores(model.spec, model.weights, tokens)) >
          3 * targets().front().tolerance);
  };
  const auto weights_of = [](TinyModel& model) -> auto& {
    return std::get<RecurrentWeights>(model.weights.layers[0].mixer);
  };
  for (const Kind kind : {Kind::kGatedDelta, Kind::kKda, Kind::kMamba2}) {
    const LayerSpec layer{tiny_recurrent(kind, 1, 1, 8, 8), kMlp};
    check(layer, [&](TinyModel& model) { fill(weights_of(model).log_rates, -2); });
    check(layer, [&](TinyModel& model) { fill(weights_of(model).taps[1], 1); });
  }
  const LayerSpec layer{tiny_windowed(2, 1, 8, 37), kMlp};
  check(layer, [](TinyModel& model) { model.spec.layers[0].attention()->window = 38; });
  check(layer, [](TinyModel& model) { fill(*model.attention(0).sinks, 0); });
}

TEST_CASE("no bit of a hybrid depends on the chunks, on where it forks, or on what it replays") {
  TinyModel model(24, 1, 1, 2, DType::kBf16, true);
  model.make_hybrid(true);
  SUBCASE("16-bit") {}
  SUBCASE("int8, without a window") {
    if (!has_time()) return;
    model.make_hybrid(false);
    model.options.weights = model.options.kv_dtype = Precision::kInt8;
  }
  const Tokens prompt = some_tokens(2 * kPageTokens - 9);
  for (const Target& target : targets()) {
    INFO(target.name);
    Engine plain = model.engine(target, 1, 128, 400);
    const Output expected = generate(plain, prompt, for_tokens(14), 1);
    for (const int chunk : {1, 33}) {
      Engine engine = model.engine(target, 2, chunk, 400);
      check_same(generate(engine, prompt, for_tokens(14), 1), expected);
    }

    Engine engine = model.engine(target, 2, 40, 400);
    const Node root = engine.open_tree(prompt).node();
    const Node whole = expand(engine, root, 3, for_tokens(14))[1];
    CHECK(whole.output().logprobs == expected.logprobs);
    CHECK(root.score(expected.tokens).values() == expected.logprobs);
    // The path's last token is the page's last but one, its last, and the next page's first.
    for (const int kept : {8, 9, 10}) {
      const Output rest = expand(engine, whole.at(kept), 2, for_tokens(3))[1].output();
      CHECK(rest.logprobs == std::vector(&expected.logprobs[kept], &expected.logprobs[kept + 3]));
    }
    // No node ends in the middle of the appended tokens, so there is no checkpoint there.
    const Node longer = whole.append(some_tokens(6 * kPageTokens, 1)).node();
    const Node earlier = longer.at(2 * kPageTokens + 5);
    const std::int64_t replayed = engine.stats().tokens_replayed;
    CHECK(start(engine, earlier, for_tokens(2)).node().output().logprobs ==
          generate(plain, earlier.path_tokens(), for_tokens(2)).logprobs);
    CHECK(engine.stats().tokens_replayed > replayed + kPageTokens);
  }
}

TEST_CASE("a recurrent layer's input beyond float16 fails its run") {
  TinyModel model = model_of(16, {{tiny_recurrent(Kind::kMamba2, 1, 1, 8, 8), kMlp}});
  fill(*std::get<RecurrentWeights>(model.weights.layers[0].mixer).value.bias, 1e6F);
  for (const Target& target : targets()) {
    Engine engine = model.engine(target);
    CHECK(error_of([&] { generate(engine, {1, 2}, for_tokens(1)); }) == ErrorCode::kInternal);
  }
}

}  // namespace
}  // namespace reasoning_core::test
