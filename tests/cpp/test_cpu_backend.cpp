#include <cmath>
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "backend/formats.h"
#include "conformance.h"

namespace reasoning_core::test {

std::vector<Target> targets() {
  std::vector<Target> all;
  for (const cpu::Kernels* kernels : all_kernels()) {
    const auto make = [=](const ModelSpec& spec, const Weights& weights,
                          const EngineOptions& options, int pages) {
      cpu::DeviceSettings settings = cpu::settle_device(spec, weights, options);
      settings.kernels = kernels;
      settings.pool_pages = pages;
      return cpu::make_backend(spec, weights, settings);
    };
    all.push_back({kernels->name, 4e-3, make});
  }
  return all;
}

namespace {

TEST_CASE("a lone row, whose KV heads are read together, equals the same row in a chunk") {
  TinyModel model(24, 4, 2, 8, DType::kBf16, false);
  in_each_precision(model);
  const Tokens prompt = some_tokens(4 * kSpanTokens + 5);
  Engine engine = model.engine(targets().front());
  const Output alone = generate(engine, prompt, for_tokens(70));
  engine.clear_cache();
  CHECK(engine.open_tree(prompt).node().score(alone.tokens).values() == alone.logprobs);
}

TEST_CASE("many rows over several stretches of inputs give the bits of few, on any threads") {
  const Tokens tokens = some_tokens(97);
  for (const DType dtype : {DType::kBf16, DType::kF16}) {
    const TinyModel model(cpu::kWidenedInputs + 7, 2, 1, 16, dtype, dtype == DType::kBf16);
    for (const Target& target : targets()) {
      INFO(target.name);
      const auto score = [&](int threads, int chunk) {
        Engine engine = model.engine(target, threads, chunk);
        return engine.open_tree(Tokens{0}).node().score(tokens).values();
      };
      const std::vector<float> expected = score(1, 7);
      CHECK(score(1, 41) == expected);
      CHECK(score(4, 128) == expected);
    }
  }
}

TEST_CASE("attention ignores NaN in unseen positions, and survives huge scores over many waves") {
  const ModelSpec model = TinyModel(8, 2, 1, 8, DType::kF32, false).spec;
  const AttentionSpec& spec = *model.layers[0].attention();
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
  const cpu::KvPages pages(model, kv_format(precision), kPages);
  std::memset(pages.head(0, 0, 0), 0xFF, pages.page_bytes() * kPages);
  for (int position = 0; position < kLength; ++position) {
    // Scores rise by hundreds from one position to the next at the end, where the last seen wins.
    const int late = std::max(0, position - (kLength - 2 * kRows));
    const std::vector<float> key(spec.head_dim, static_cast<float>(late));
    const std::vector<float> value(spec.head_dim, static_cast<float>(position % 97));
    kernels.write_kv(pages.shape(0), key.data(), value.data(), position % kPageTokens,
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
  attention.run(0, plan, q, out, {});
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
      cpu::page_layout(model.spec, KvFormat::kF16).page_bytes() * settings.pool_pages;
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
