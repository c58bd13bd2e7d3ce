// The Backend contract. It runs on each of the CPU's instruction sets, on the emulator and on a
// GPU.
#include "backend/attention_plan.h"
#include "backend/sampling.h"
#include "base/hash.h"
#include "conformance.h"

namespace reasoning_core::test {
namespace {

void check_against_reference(const TinyModel& model, int length) {
  const Tokens tokens = some_tokens(length);
  const ReferenceOutput reference = run_reference(model.spec, model.weights, tokens);
  Doubles expected;
  for (int i = 1; i < length; ++i) expected.push_back(reference.logprobs[i - 1][tokens[i]]);
  for (const Target& target : targets()) {
    INFO(target.name, ", hidden size ", model.spec.hidden_size);
    Engine engine = model.engine(target, 2, 150);
    const Node first = engine.open_tree(std::span(tokens).first(1)).node();
    CHECK(largest_gap(first.next_logprobs().values(), reference.logprobs[0]) < target.tolerance);
    CHECK(largest_gap(first.score(std::span(tokens).subspan(1)).values(), expected) <
          target.tolerance);
    const Node whole = engine.open_tree(tokens).node();
    CHECK(largest_gap(whole.next_logprobs().values(), reference.logprobs.back()) <
          target.tolerance);
  }
}

TEST_CASE("a backend matches a float64 model, on ragged shapes") {
  constexpr int kTwoSpans = kSpanTokens + 41;
  check_against_reference({37, 3, 1, 10, DType::kBf16, true}, kTwoSpans);
  check_against_reference({64, 2, 2, 64, DType::kF16, false}, kTwoSpans);
  check_against_reference({21, 7, 1, 2, DType::kF32, true}, kTwoSpans);
  check_against_reference({48, 4, 1, 128, DType::kBf16, true}, kTwoSpans);
  check_against_reference({50, 4, 2, 80, DType::kBf16, false}, 70);
  check_against_reference({30, 71, 1, 4, DType::kBf16, false}, 35);  // A group of several tiles.
  check_against_reference({1031, 2, 1, 40, DType::kBf16, true}, 3);  // Longer than any pipeline.
}

TEST_CASE("layers that differ in every way match a float64 model") {
  check_against_reference(model_of_unlike_layers(), kSpanTokens + 41);
}

TEST_CASE("layers that differ keep their bits through forks, which copy a page of them") {
  TinyModel model = model_of_unlike_layers();
  in_each_precision(model);
  for (const Target& target : targets()) {
    INFO(target.name);
    Engine forking = model.engine(target, 2, 7);
    const Node root = forking.open_tree(some_tokens(45)).node();
    const Output forked = expand(forking, root, 3, for_tokens(6)).back().output();
    CHECK(forking.stats().pages_copied > 0);
    Engine plain = model.engine(target);
    const Output expected = generate(plain, some_tokens(45), for_tokens(6), 2);
    CHECK(forked.tokens == expected.tokens);
    CHECK(forked.logprobs == expected.logprobs);
  }
}

TEST_CASE("activations beyond the range of float16 are carried, as real models need") {
  TinyModel model(20, 1, 1, 8, DType::kF32, true);
  for (Linear* part : {&model.mlp(0).gate, &model.mlp(0).up}) {
    fill(*part->bias, 700);
  }
  check_against_reference(model, 3);
}

TEST_CASE("int8 weights and int8 KV each stay close to a float64 model") {
  const Tokens tokens = some_tokens(70);
  for (const auto setting : {&EngineOptions::weights, &EngineOptions::kv_dtype}) {
    for (TinyModel model :
         {TinyModel(77, 3, 1, 10, DType::kF16, true), TinyModel(64, 2, 2, 64, DType::kBf16, false),
          TinyModel(140, 2, 1, 128, DType::kBf16, false)}) {
      const Doubles expected = run_reference(model.spec, model.weights, tokens).logprobs.back();
      for (const Target& target : targets()) {
        INFO(target.name, ", hidden size ", model.spec.hidden_size);
        const auto gap_with = [&](Precision precision) {
          model.options.*setting = precision;
          Engine engine = model.engine(target, 2);
          return largest_gap(engine.open_tree(tokens).node().next_logprobs().values(), expected);
        };
        const double gap = gap_with(Precision::kInt8);
        CHECK(gap < (setting == &EngineOptions::weights ? 0.25 : 0.08));
        CHECK(gap != gap_with(Precision::kAuto));
      }
    }
  }
}

TEST_CASE("no bit depends on the batch, the threads, the chunks, the cache or the forks") {
  TinyModel model(40, 3, 1, 16, DType::kBf16, true);
  in_each_precision(model, has_time());
  const Tokens prompt = some_tokens(kSpanTokens - 12);  // The output crosses a span.
  RunOptions options = for_tokens(24);
  options.sampling = {.temperature = 0.9F,
                      .top_k = 50,
                      .top_p = 0.9F,
                      .repetition_penalty = 1.2F,
                      .presence_penalty = 0.5F,
                      .frequency_penalty = 0.5F,
                      .logit_bias = {}};
  for (const Target& target : targets()) {
    INFO(target.name);
    Engine plain = model.engine(target);
    const Output expected = generate(plain, prompt, options, 3);
    const Output cached = generate(plain, prompt, options, 3);
    check_same(cached, expected);
    CHECK(cached.usage.cached_tokens == count_of(prompt));

    for (const int chunk : {1, 5, 33, 4096}) {
      Engine engine = model.engine(target, 1 + chunk % 3, chunk);
      check_same(generate(engine, prompt, options, 3), expected);
    }

    Engine crowded = model.engine(target, 2, 64, 14);
    std::vector<Prompt> prompts;
    for (int i = 0; i < 15; ++i) {
      prompts.push_back(
          {joined(Tokens(prompt.begin(), prompt.end() - 9 * (i / 2)), some_tokens(i % 2 * 9, i)),
           static_cast<std::uint64_t>(i)});
    }
    prompts.insert(prompts.begin() + 9, {prompt, 3});
    check_same(crowded.generate(prompts, options)[9].node().output(), expected);

    Engine forked = model.engine(target, 2);
    const Node root = forked.open_tree(prompt).node();
    RunOptions part = options;
    part.max_tokens = 7;
    const Node head = expand(forked, root, 70, part)[3];
    part.max_tokens = 17;
    const Node tail = expand(forked, head, 5, part)[3];
    CHECK(joined(head.output().tokens, tail.output().tokens) == expected.tokens);
    CHECK(tail.output().logprobs.back() == expected.logprobs.back());
    CHECK(root.score(expected.tokens).values() == expected.logprobs);
  }
}

// Builds steps by hand. A page's slot is its number, backwards.
struct StepMaker {
  static constexpr int kSlots = 64;

  // Adds rows for tokens [begin, end) of a path, whose last page so far is `page`. Gives its new
  // one.
  int extend(int page, const Tokens& path, int begin, int end) {
    for (int position = begin; position < end; ++position) {
      if (position % kPageTokens == 0) page = add_page(page);
      step.rows.push_back({path[position], position, page, true});
    }
    return page;
  }

  int fork(int page, int length) {
    const int copy = add_page(step.pages[page].parent);
    step.copies.push_back({step.pages[page].slot, step.pages[copy].slot, length % kPageTokens});
    return copy;
  }

  Sample& sample_last_row() {
    Sample& sample = step.samples.emplace_back();
    sample.row = count_of(step.rows) - 1;
    sample.forced = 0;
    sample.all_logprobs = true;
    return sample;
  }

  StepResult run(Backend& backend) {
    backend.launch(step);
    StepResult result = backend.wait();
    const std::vector<StepPage> pages = step.pages;
    step.clear();
    step.pages = pages;
    return result;
  }

  int add_page(int parent) {
    step.pages.push_back({kSlots - 1 - count_of(step.pages), parent});
    return count_of(step.pages) - 1;
  }

  Step step;
};

TEST_CASE("prefill, decode, draft and read-only rows in one step each equal their own plain run") {
  TinyModel model(40, 4, 2, 16, DType::kBf16, false);
  in_each_precision(model);
  constexpr int kTrunk = 2 * kPageTokens - 2;  // Drafts of three tokens cross into a new page.
  const Tokens trunk = some_tokens(kTrunk);
  for (const Target& target : targets()) {
    INFO(target.name);
    const auto backend = model.backend(target, StepMaker::kSlots);
    StepMaker mixed;
    const int page = mixed.extend(-1, trunk, 0, kTrunk);
    mixed.run(*backend);

    std::vector<Tokens> paths;
    const auto add = [&](int from, const Tokens& path, int begin) {
      mixed.extend(from, path, begin, count_of(path));
      mixed.sample_last_row();
      paths.push_back(path);
    };
    int copy = page;  // Each is a copy of the last, so their order matters.
    for (int draft = 1; draft <= 4; ++draft) {
      copy = mixed.fork(copy, kTrunk);
      add(copy, joined(trunk, some_tokens(draft, draft)), kTrunk);
    }
    add(-1, some_tokens(45, 9), 0);
    add(page, joined(trunk, {7}), kTrunk);
    add(0, Tokens(trunk.begin(), trunk.begin() + 20), 19);
    mixed.step.rows.back().writes_kv = false;
    const StepResult together = mixed.run(*backend);

    for (std::size_t i = 0; i < paths.size(); ++i) {
      StepMaker plain;
      plain.extend(-1, paths[i], 0, count_of(paths[i]));
      plain.sample_last_row();
      REQUIRE(count_of(together.samples[i].all_logprobs) == model.spec.vocab_size);
      CHECK(together.samples[i].all_logprobs == plain.run(*backend).samples[0].all_logprobs);
    }
  }
}

TEST_CASE("a tap gives the residual stream") {
  const TinyModel model(37, 3, 1, 10, DType::kF16, true);
  const Tokens tokens = some_tokens(9);
  const Doubles last = run_reference(model.spec, model.weights, tokens).residual[5];
  std::vector<float> embedding(model.spec.hidden_size);
  model.weights.embedding.weight.read_rows_as_floats(tokens[2], 1, embedding.data());
  for (const Target& target : targets()) {
    StepMaker maker;
    maker.extend(-1, tokens, 0, count_of(tokens));
    maker.step.taps = {{5, model.spec.layer_count()}, {2, 0}};
    const StepResult result = maker.run(*model.backend(target, StepMaker::kSlots));
    CHECK(largest_gap(result.taps[0], last) < 2.5 * target.tolerance);
    CHECK(result.taps[1] == embedding);
  }
}

// The Gumbel-max draw in float64.
Token reference_draw(const Doubles& shares, std::uint64_t key) {
  Doubles speeds(shares.size());
  for (std::uint32_t token = 0; token < shares.size(); ++token) {
    speeds[token] = shares[token] / -std::log1p(-(noise_for(token, key) + 0.5) * 0x1p-31);
  }
  return static_cast<Token>(std::ranges::max_element(speeds) - speeds.begin());
}

// Many samples on one row of a model whose vocabulary is larger than any block of threads.
class OneRow {
 public:
  static constexpr int kSize = 9001;

  explicit OneRow(const Target& target)
      : backend_(
            TinyModel(16, 1, 1, 8, DType::kBf16, false, kSize).backend(target, StepMaker::kSlots)) {
    Sample whole;
    whole.forced = 0;
    whole.all_logprobs = true;
    logprobs = run({whole})[0].all_logprobs;
  }

  std::vector<SampleResult> run(const std::vector<Sample>& samples) {
    StepMaker maker;
    maker.extend(-1, {5}, 0, 1);
    maker.step.samples = samples;
    return maker.run(*backend_).samples;
  }

  std::vector<float> logprobs;

 private:
  std::unique_ptr<Backend> backend_;
};

TEST_CASE("each draw is the one that float64 gives with the same noise") {
  constexpr int kDraws = 20;
  std::vector<SamplingOptions> cases(8);
  cases[1].temperature = 0.3F;
  cases[2].top_k = 9;
  cases[3].top_p = 0.2F;
  cases[4].min_p = 0.3F;
  cases[5] = {.temperature = 1.7F, .top_k = 60, .top_p = 0.7F, .min_p = 0.05F, .logit_bias = {}};
  cases[6].top_k = 2000;
  cases[7].top_k = 1;
  std::vector<Sample> samples(cases.size() * kDraws);
  for (std::size_t i = 0; i < samples.size(); ++i) {
    samples[i].options = &cases[i / kDraws];
    samples[i].noise_key = hash_step(1, i);
  }
  for (const Target& target : targets()) {
    OneRow row(target);
    const std::vector<SampleResult> results = row.run(samples);
    Doubles shares;
    for (std::size_t i = 0; i < samples.size(); ++i) {
      INFO(target.name, ", sample ", i);
      if (i % kDraws == 0) shares = filtered(row.logprobs, *samples[i].options);
      REQUIRE(results[i].token == reference_draw(shares, samples[i].noise_key));
      CHECK(results[i].logprob == row.logprobs[results[i].token]);
    }
  }
}

TEST_CASE("top log-probabilities are the best, in order") {
  std::vector<Sample> samples;
  for (const int count : {1, 5, 500, 1024}) {
    samples.emplace_back().forced = count;
    samples.back().top_logprobs = count;
  }
  for (const Target& target : targets()) {
    OneRow row(target);
    const std::vector<int> order = by_rank(row.logprobs);
    for (const SampleResult& result : row.run(samples)) {
      REQUIRE(count_of(result.top_logprobs) == result.token);
      for (int rank = 0; rank < result.token; ++rank) {
        const auto [token, logprob] = result.top_logprobs[rank];
        CHECK(logprob == row.logprobs[order[rank]]);
        CHECK(logprob == row.logprobs[token]);
      }
    }
  }
}

TEST_CASE("the entropy is that of the whole distribution, beside any other request") {
  std::vector<Sample> samples(4);
  for (int i = 0; i < 4; ++i) {
    samples[i].forced = i;
    samples[i].entropy = true;
    samples[i].top_logprobs = i % 2 * 20;
    samples[i].all_logprobs = i >= 2;
  }
  for (const Target& target : targets()) {
    INFO(target.name);
    OneRow row(target);
    double entropy = 0;
    for (const float logprob : row.logprobs) entropy -= std::exp(double{logprob}) * logprob;
    for (const SampleResult& result : row.run(samples)) {
      CHECK(result.entropy == doctest::Approx(entropy).epsilon(1e-4));
      if (result.token >= 2) CHECK(result.all_logprobs == row.logprobs);
    }
  }
}

TEST_CASE("penalties, bias and masks change the choice but not the log-probabilities") {
  for (const Target& target : targets()) {
    INFO(target.name);
    OneRow row(target);
    const std::vector<int> order = by_rank(row.logprobs);
    const std::vector<TokenCount> seen{{order[0], 3}, {order[1], 0}};
    std::vector<std::uint32_t> allowed(ceil_div(OneRow::kSize, 32), ~0U);
    allowed[order[0] / 32] &= ~(1U << (order[0] % 32));
    const std::vector<std::uint32_t> nothing(allowed.size());

    const std::vector<int> expected_ranks{0, 1, 1, 2, 99, 1};
    std::vector<SamplingOptions> options(expected_ranks.size() + 1);
    std::vector<Sample> samples(options.size());
    for (std::size_t i = 0; i < samples.size(); ++i) {
      options[i].temperature = 0;
      samples[i].options = &options[i];
      samples[i].seen = seen;
    }
    options[1].presence_penalty = 5;  // It spares the prompt.
    options[2].frequency_penalty = (row.logprobs[order[0]] - row.logprobs[order[1]]) / 2;
    options[3].repetition_penalty = 2;  // It does not.
    options[4].logit_bias = {{order[5], 1}, {order[99], 50}};
    samples[5].allowed = allowed;
    samples[6].allowed = nothing;

    const std::vector<SampleResult> results = row.run(samples);
    for (std::size_t i = 0; i < expected_ranks.size(); ++i) {
      REQUIRE(results[i].token == order[expected_ranks[i]]);
      CHECK(results[i].logprob == row.logprobs[results[i].token]);
    }
    CHECK(results.back().token == kNoToken);
  }
}

TEST_CASE("a key or a value beyond float16 fails its run, and one within it does not") {
  for (const auto part : {&AttentionWeights::key, &AttentionWeights::value}) {
    for (const float size : {2e4F, 7e4F, -1e9F}) {
      TinyModel model(16, 1, 1, 8, DType::kF32, true);
      for (LayerSpec& layer : model.spec.layers) layer.attention()->qk_norm = false;
      model.weights = find_weights(model.spec, RandomTensors(16, DType::kF32));
      fill(*(model.attention(1).*part).bias, size);
      for (const Target& target : targets()) {
        INFO(target.name, ", ", size);
        Engine engine = model.engine(target);
        const Node root = engine.open_tree(Tokens{1, 2, 3}).node();
        const auto expected = size == 2e4F ? std::nullopt : std::optional(ErrorCode::kInternal);
        CHECK(error_of([&] { start(engine, root, for_tokens(1)).node(); }) == expected);
        CHECK(error_of([&] { root.score(Tokens{4}).values(); }) == expected);
        CHECK(error_of([&] { root.next_logprobs().values(); }) == expected);
      }
    }
  }
}

TEST_CASE("a model that gives NaN gives no token") {
  TinyModel model(16, 1, 1, 8, DType::kF32, true);
  fill(*model.attention(0).value.bias, NAN);
  for (const Precision precision : {Precision::kAuto, Precision::kInt8}) {
    model.options.kv_dtype = precision;
    for (const Target& target : targets()) {
      INFO(target.name);
      Engine engine = model.engine(target);
      CHECK(error_of([&] { generate(engine, {1, 2, 3}, for_tokens(1)); }) == ErrorCode::kInternal);
    }
  }
}

}  // namespace
}  // namespace reasoning_core::test
