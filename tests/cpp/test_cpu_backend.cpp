#include <cmath>
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "model/random_tensors.h"
#include "reference_model.h"
#include "support.h"

namespace reasoning_core::test {
namespace {

struct TinyModel {
  TinyModel(int hidden, int heads, int kv_heads, int head_dim, DType dtype, bool extras) {
    spec.vocab_size = 259;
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
    for (int pair = 0; pair < head_dim / 2; ++pair) {
      spec.rope.frequencies.push_back(std::pow(0.6F, static_cast<float>(pair)));
    }
    weights = find_weights(spec, RandomTensors(hidden, dtype));
  }

  std::unique_ptr<Backend> backend(const cpu::Kernels& kernels, int threads, int pages) const {
    cpu::DeviceSettings settings = cpu::settle_device(spec, weights, precisions);
    settings.kernels = &kernels;
    settings.threads = threads;
    settings.pool_pages = pages;
    return cpu::make_backend(spec, weights, settings);
  }

  Engine engine(const cpu::Kernels& kernels, int threads = 1, int chunk = 128,
                int pages = 256) const {
    EngineOptions options;
    options.prefill_chunk = chunk;
    return Engine(EngineCore::create({spec, byte_vocabulary(spec.vocab_size), {}},
                                     backend(kernels, threads, pages), options));
  }

  ModelSpec spec;
  Weights weights;
  EngineOptions precisions;
};

// NaN counts as infinitely far.
double largest_gap(std::span<const float> actual, const Doubles& expected) {
  REQUIRE(actual.size() == expected.size());
  double largest = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double gap = std::abs(actual[i] - expected[i]);
    largest = std::isnan(gap) ? INFINITY : std::max(largest, gap);
  }
  return largest;
}

void check_same(const Output& actual, const Output& expected) {
  CHECK(actual.tokens == expected.tokens);
  CHECK(actual.logprobs == expected.logprobs);
}

TEST_CASE("every instruction set matches a float64 model, on ragged shapes") {
  const Tokens tokens = some_tokens(kSpanPages * kPageTokens + 41);
  for (const TinyModel& model :
       {TinyModel(37, 3, 1, 10, DType::kBf16, true), TinyModel(64, 2, 2, 64, DType::kF16, false),
        TinyModel(21, 7, 1, 2, DType::kF32, true), TinyModel(48, 4, 2, 40, DType::kBf16, false)}) {
    const ReferenceOutput reference = run_reference(model.spec, model.weights, tokens);
    Doubles expected;
    for (std::size_t i = 1; i < tokens.size(); ++i)
      expected.push_back(reference.logprobs[i - 1][tokens[i]]);
    for (const cpu::Kernels* kernels : all_kernels()) {
      INFO(std::string(kernels->name), ", hidden size ", model.spec.hidden_size);
      Engine engine = model.engine(*kernels, 2);
      const Node first = engine.open_tree(std::span(tokens).first(1)).node();
      CHECK(largest_gap(first.score(std::span(tokens).subspan(1)).values(), expected) < 4e-3);
      const Node whole = engine.open_tree(tokens).node();
      CHECK(largest_gap(whole.next_logprobs().values(), reference.logprobs.back()) < 4e-3);
    }
  }
}

TEST_CASE("int8 weights and int8 KV each stay close to a float64 model, on every instruction set") {
  const Tokens tokens = some_tokens(70);
  for (const auto setting : {&EngineOptions::weights, &EngineOptions::kv_dtype}) {
    for (TinyModel model : {TinyModel(77, 3, 1, 10, DType::kF16, true),
                            TinyModel(64, 2, 2, 64, DType::kBf16, false)}) {
      const Doubles expected = run_reference(model.spec, model.weights, tokens).logprobs.back();
      for (const cpu::Kernels* kernels : all_kernels()) {
        INFO(std::string(kernels->name), ", hidden size ", model.spec.hidden_size);
        const auto gap_with = [&](Precision precision) {
          model.precisions.*setting = precision;
          Engine engine = model.engine(*kernels, 2);
          return largest_gap(engine.open_tree(tokens).node().next_logprobs().values(), expected);
        };
        const double gap = gap_with(Precision::kInt8);
        CHECK(gap < 0.08);
        CHECK(gap != gap_with(Precision::kAuto));
      }
    }
  }
}

TEST_CASE("no bit depends on the batch, the threads, the chunks, the cache or the forks") {
  TinyModel model(40, 3, 1, 16, DType::kBf16, true);
  SUBCASE("16-bit") {}
  SUBCASE("int8") { model.precisions.weights = model.precisions.kv_dtype = Precision::kInt8; }
  const Tokens prompt = some_tokens(kSpanPages * kPageTokens - 12);  // The output crosses a span.
  RunOptions options = for_tokens(24);
  options.sampling = {.temperature = 0.9F,
                      .top_k = 50,
                      .top_p = 0.9F,
                      .repetition_penalty = 1.2F,
                      .presence_penalty = 0.5F,
                      .frequency_penalty = 0.5F,
                      .logit_bias = {}};
  for (const cpu::Kernels* kernels : all_kernels()) {
    INFO(std::string(kernels->name));
    Engine plain = model.engine(*kernels);
    const Output expected = generate(plain, prompt, options, 3);
    const Output cached = generate(plain, prompt, options, 3);
    check_same(cached, expected);
    CHECK(cached.usage.cached_tokens == count_of(prompt));

    for (const int chunk : {1, 5, 33, 4096}) {
      Engine engine = model.engine(*kernels, 1 + chunk % 3, chunk);
      check_same(generate(engine, prompt, options, 3), expected);
    }

    Engine crowded = model.engine(*kernels, 2, 64, 14);
    std::vector<Prompt> prompts;
    for (int i = 0; i < 15; ++i) {
      prompts.push_back(
          {joined(Tokens(prompt.begin(), prompt.end() - 9 * (i / 2)), some_tokens(i % 2 * 9, i)),
           static_cast<std::uint64_t>(i)});
    }
    prompts.insert(prompts.begin() + 9, {prompt, 3});
    check_same(crowded.generate(prompts, options)[9].node().output(), expected);

    Engine forked = model.engine(*kernels, 2);
    const Node root = forked.open_tree(prompt).node();
    RunOptions part = options;
    part.max_tokens = 7;
    const Node head = expand(forked, root, 70, part)[3];  // More rows than one block of logits.
    part.max_tokens = 17;
    const Node tail = expand(forked, head, 5, part)[3];
    CHECK(joined(head.output().tokens, tail.output().tokens) == expected.tokens);
    CHECK(tail.output().logprobs.back() == expected.logprobs.back());
    CHECK(root.score(expected.tokens).values() == expected.logprobs);
  }
}

TEST_CASE("a lone row, whose KV heads are read together, equals the same row in a chunk") {
  const TinyModel model(24, 4, 2, 8, DType::kBf16, false);
  const Tokens prompt = some_tokens(4 * kSpanPages * kPageTokens + 5);
  Engine engine = model.engine(cpu::chosen_kernels());
  const Output alone = generate(engine, prompt, for_tokens(70));
  engine.clear_cache();
  CHECK(engine.open_tree(prompt).node().score(alone.tokens).values() == alone.logprobs);
}

TEST_CASE("a tap gives the residual stream") {
  const TinyModel model(37, 3, 1, 10, DType::kBf16, true);
  const Tokens tokens = some_tokens(9);
  Step step;
  step.pages = {{0, -1}};
  for (int i = 0; i < count_of(tokens); ++i) step.rows.push_back({tokens[i], i, 0, true});
  step.taps = {{5, model.spec.layers}, {2, 0}};
  const auto backend = model.backend(cpu::chosen_kernels(), 1, 1);
  backend->launch(step);
  const StepResult& result = backend->wait();
  CHECK(largest_gap(result.taps[0], run_reference(model.spec, model.weights, tokens).residual[5]) <
        1e-2);
  std::vector<float> embedding(model.spec.hidden_size);
  model.weights.embedding.weight.read_rows_as_floats(tokens[2], 1, embedding.data());
  CHECK(result.taps[1] == embedding);
}

TEST_CASE("attention ignores NaN in unseen positions, and survives huge scores over many waves") {
  const ModelSpec spec = TinyModel(8, 2, 1, 8, DType::kF32, false).spec;
  constexpr int kPages = 90 * kSpanPages;
  constexpr int kRows = 101;
  constexpr int kLength = kPages * kPageTokens - 7;
  std::vector<StepPage> path;
  for (int page = 0; page < kPages; ++page) path.push_back({kPages - 1 - page, page - 1});
  std::vector<Row> rows;
  for (int position = kLength - kRows; position < kLength; ++position) {
    rows.push_back({0, position, position / kPageTokens, true});
  }
  const cpu::Kernels& kernels = cpu::chosen_kernels();
  Precision precision = Precision::kAuto;
  SUBCASE("f16") {}
  SUBCASE("int8") { precision = Precision::kInt8; }
  const cpu::KvPages pages(spec, precision, kPages);
  std::memset(pages.head(0, 0, 0), 0xFF, pages.page_bytes() * kPages);
  for (int position = 0; position < kLength; ++position) {
    // Scores rise by hundreds from one position to the next at the end, where the last seen wins.
    const int late = std::max(0, position - (kLength - 2 * kRows));
    const std::vector<float> key(spec.head_dim, static_cast<float>(late));
    const std::vector<float> value(spec.head_dim, static_cast<float>(position % 97));
    kernels.write_kv(pages.shape(), key.data(), value.data(), position % kPageTokens,
                     pages.head(path[position / kPageTokens].slot, 0, 0));
  }
  cpu::Buffer q;
  cpu::Buffer out;
  q.reserve(kRows, spec.query_size());
  out.reserve(kRows, spec.query_size());
  for (int row = 0; row < kRows; ++row) std::fill_n(q.row(row), spec.query_size(), 100.0F);
  ThreadPool pool(2);
  cpu::Attention attention(kernels, pages, pool);
  AttentionPlan plan;
  plan.build(path, rows, attention.task_rows());
  attention.run(0, plan, q, out);
  for (int row = 0; row < kRows; ++row) {
    const Doubles expected(spec.query_size(), rows[row].position % 97);
    CHECK(largest_gap({out.row(row), expected.size()}, expected) < 0.5);
  }
}

TEST_CASE("the plan visits a shared page once for all the rows below it, at every level") {
  std::vector<StepPage> pages;
  std::vector<Row> rows;
  const auto add_chain = [&](int parent, int count) {
    for (int i = 0; i < count; ++i, parent = count_of(pages) - 1)
      pages.push_back({count_of(pages), parent});
    return parent;
  };
  const int prompt = add_chain(-1, 21);
  std::array<int, 4> middles{};
  for (int& middle : middles) middle = add_chain(prompt, 6);
  // Interleaved, so that the plan has to bring each subtree's rows together.
  for (int leaf = 0; leaf < 16; ++leaf) {
    rows.push_back({0, 28 * kPageTokens + leaf, add_chain(middles[leaf % 4], 2), true});
  }
  AttentionPlan plan;
  plan.build(pages, rows, 16);
  CHECK(plan.visits.size() == pages.size());
  plan.build(pages, rows, 8);
  CHECK(plan.visits.size() == pages.size() + 21);
}

TEST_CASE("pools fit a small container, and sizes that cannot fit are refused") {
  const TinyModel model(64, 2, 2, 64, DType::kBf16, false);
  const MachineLimits limits{2, std::size_t{512} << 20};
  const cpu::DeviceSettings settings = cpu::settle_device(model.spec, model.weights, {}, limits);
  CHECK(settings.threads == 2);
  const std::size_t pool =
      model.backend(*settings.kernels, 1, settings.pool_pages)->info().page_bytes *
      settings.pool_pages;
  CHECK(pool > limits.memory_bytes / 4);
  CHECK(pool < limits.memory_bytes / 2);
  EngineOptions options;
  options.kv_cache_bytes = limits.memory_bytes;
  CHECK(error_of([&] { cpu::settle_device(model.spec, model.weights, options, limits); }) ==
        ErrorCode::kCapacity);
  CHECK(error_of([&] { cpu::settle_device(model.spec, model.weights, {}, {2, 1000}); }) ==
        ErrorCode::kCapacity);
}

}  // namespace
}  // namespace reasoning_core::test
