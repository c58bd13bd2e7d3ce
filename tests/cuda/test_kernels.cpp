// What the conformance suite cannot reach through a Backend. It runs on the emulator and on a GPU.
#include <cstring>

#include "backend/choose.h"
#include "backend/cpu/cpu_backend.h"
#include "cuda_target.h"
#include "gpu/attention_rig.h"
#include "memory_store.h"

namespace reasoning_core::test {
namespace {

// With one head of each kind, whose dimensions are all alike.
struct Position {
  int position;
  Slot slot;
  float query, key, value;
};

void write_positions(bench::AttentionRig& rig, const std::vector<Position>& positions) {
  std::vector<cuda::DeviceRow> rows;
  std::vector<Slot> slots;
  std::vector<float> qkv;
  for (const auto& [position, slot, query, key, value] : positions) {
    rows.push_back({0, position, count_of(slots), count_of(slots) + 1});
    slots.push_back(slot);
    for (const float part : {query, key, value}) qkv.insert(qkv.end(), rig.shape().head_dim, part);
  }
  rig.io.clear();
  const auto row_list = rig.io.add_list(rows);
  const auto slot_list = rig.io.add_list(slots);
  const cuda::WordRange inputs = rig.io.add(qkv);
  rig.io.upload();
  rig.attention.reserve(count_of(rows));
  cuda::RopeAndKv job{};
  job.pages = rig.pages.layer(0);
  job.rows = rig.io.list(row_list);
  job.slots = rig.io.list(slot_list);
  job.qkv = {rig.io.uploaded<float>(inputs), 3 * rig.shape().head_dim};
  job.queries = rig.attention.queries();
  job.heads = cuda::heads_of(rig.shape());
  job.rotated_pairs = rig.shape().head_dim / 2;
  job.row_count = count_of(rows);
  rig.queue.add(cuda::launch_of(job));
  rig.launcher.submit();
  rig.stream.wait();
}

// The first dimension of each row's output.
std::vector<float> attend(bench::AttentionRig& rig, int rows) {
  rig.enqueue(0);
  rig.launcher.submit();
  cuda::PinnedMemory pinned;
  const std::ptrdiff_t stride = rig.out.rows().stride;
  pinned.grow_to(rows * stride * sizeof(cuda::Half));
  rig.stream.download(pinned.data(), rig.out.rows().data, pinned.size());
  rig.stream.wait();
  std::vector<float> outputs(rows);
  for (int row = 0; row < rows; ++row)
    outputs[row] = f16_to_float(pinned.data<cuda::Half>()[row * stride]);
  return outputs;
}

TEST_CASE("attention survives huge scores over many spans, and NaN reaches only those who see it") {
  const ModelSpec spec = TinyModel(8, 1, 1, 8, DType::kF32, false).spec;
  constexpr int kTrunk = 18 * kSpanTokens;
  constexpr int kOwn = 5;
  constexpr int kBranches = 6;
  const bench::Branches tree = bench::Branches().grow(1, kTrunk).grow(kBranches, kOwn);
  Precision precision = Precision::kAuto;
  SUBCASE("f16") {}
  SUBCASE("int8") { precision = Precision::kInt8; }

  // Scores rise by hundreds from one position to the next on a branch, so the last seen wins.
  std::vector<Position> positions;
  std::vector<Row> rows;
  for (int branch = 0; branch < kBranches; ++branch) {
    for (int own = 0; own < kOwn; ++own) {
      const int page = tree.rows[branch].page;
      const float value = branch == 2 && own == 3 ? NAN : static_cast<float>(count_of(rows));
      positions.push_back({kTrunk + own, page, 100, static_cast<float>(own + 1), value});
      rows.push_back({0, kTrunk + own, page, true});
    }
  }
  for (int at = 0; at < kTrunk; ++at) positions.push_back({at, at / kPageTokens, 0, -1, 99});
  bench::AttentionRig rig(spec, first_gpu(), precision, count_of(tree.pages), 0);
  cuda::check(cudaMemsetAsync(rig.pages.layer(0).data, 0xFF,
                              rig.pages.page_bytes() * rig.pages.slots(), rig.stream.get()),
              "poisoning");
  write_positions(rig, positions);
  rig.plan(tree.pages, rows);
  const std::vector<float> outputs = attend(rig, count_of(rows));
  for (int row = 0; row < count_of(rows); ++row) {
    const bool sees_nan = row / kOwn == 2 && row % kOwn >= 3;
    CHECK((sees_nan ? std::isnan(outputs[row]) : std::abs(outputs[row] - row) < 0.1));
  }
}

TEST_CASE("neither the tiles' shapes nor the waves change a bit") {
  TinyModel model(130, 4, 2, 64, DType::kBf16, true);
  in_each_precision(model);
  const Tokens tokens = some_tokens(kSpanTokens + 40);
  std::vector<float> first;
  for (const Target& target : targets()) {
    Engine engine = model.engine(target, 1, 200);
    const std::vector<float> scores = engine.open_tree(Tokens{1}).node().score(tokens).values();
    if (first.empty()) first = scores;
    CHECK(scores == first);
  }
}

TEST_CASE("bfloat16 operands match a float64 model, and carry what float16 cannot") {
  TinyModel model(40, 2, 1, 16, DType::kBf16, true);
  const Tokens tokens = some_tokens(70);
  const auto gap_with = [&](OperandPrecision operands, const Target& target) {
    model.options.operands = operands;
    Engine engine = model.engine(target);
    CHECK(doctest::String(engine.info().arithmetic_id.c_str()) == doctest::Contains("-in_bf16"));
    const Node root = engine.open_tree(tokens).node();
    const Output output = expand(engine, root, 2, for_tokens(3)).back().output();
    CHECK(root.score(output.tokens).values() == output.logprobs);
    return largest_gap(root.next_logprobs().values(),
                       run_reference(model.spec, model.weights, tokens).logprobs.back());
  };
  SUBCASE("dense") {}
  SUBCASE("published") { model.publish(published_schemes()); }
  SUBCASE("experts and latent attention") { model.make_mixture(); }
  SUBCASE("recurrent and gated") { model.make_hybrid(true); }
  SUBCASE("an activation of a hundred million") {
    for (Linear* part : {&model.mlp(0).gate, &model.mlp(0).up}) fill(*part->bias, 1e4F);
    Engine narrow = model.engine(targets().front());
    CHECK(error_of([&] { generate(narrow, tokens, for_tokens(1)); }).has_value());
  }
  CHECK(gap_with(OperandPrecision::kBfloat16, targets().front()) < 0.1);
  model.spec.overflows_float16 = true;
  CHECK(gap_with(OperandPrecision::kAuto, targets().back()) < 0.1);
}

// Few launches, so that it can run under compute-sanitizer.
TEST_CASE("every kernel, with pipelines that reuse their stages, agrees across batches") {
  RunOptions options = for_tokens(2);
  options.top_logprobs = 3;
  options.sampling = {
      .top_k = 20, .top_p = 0.8F, .repetition_penalty = 1.1F, .logit_bias = {{5, 1}}};
  for (const Precision precision : {Precision::kAuto, Precision::kInt8}) {
    // A long hidden size for the products, and a long prompt for attention.
    for (const auto& [hidden, head_dim, length] :
         {std::tuple{900, 64, 110}, {16, 128, 270}, {16, 64, 170}}) {
      TinyModel model(hidden, 4, 1, head_dim, DType::kBf16, true);
      model.spec.layers.resize(1);
      model.spec.layers[0].mlp()->size = 20;
      model.weights = find_weights(model.spec, RandomTensors(1));
      model.options.weights = model.options.kv_dtype = precision;
      Engine engine = model.engine(targets().at(1), 1, 70);
      const Node root = engine.open_tree(some_tokens(length)).node();
      const Output output = expand(engine, root, 2, options).back().output();
      CHECK(root.score(output.tokens).values() == output.logprobs);
    }
    TinyModel mixture(16, 1, 1, 8, DType::kBf16, false);
    mixture.make_mixture();
    mixture.options.weights = mixture.options.kv_dtype = precision;
    Engine engine = mixture.engine(targets().at(1), 1, 70);
    const Node root = engine.open_tree(some_tokens(110)).node();
    const Output output = expand(engine, root, 2, options).back().output();
    CHECK(root.score(output.tokens).values() == output.logprobs);
  }
}

TEST_CASE("through the host and the disk, crowded runs and a long branch keep their bits") {
  TinyModel model(24, 2, 1, 8, DType::kBf16, true);
  const Target target = targets().front();
  const TemporaryFolder folder;
  const std::size_t page_bytes = cuda::KvPages(model.spec, KvFormat::kF16).page_bytes();
  int pool = 12;
  int tokens = 88;
  std::vector<Prompt> prompts;
  for (int i = 0; i < 16; ++i) prompts.push_back({some_tokens(8, i)});  // Four times the pool.
  Engine roomy = model.engine(target);
  SUBCASE("host") { model.options.host_cache_bytes = 48 * page_bytes; }
  SUBCASE("disk") { model.options.disk_cache = folder.path; }
  SUBCASE("one branch three times the size of the pool") {
    model.options.host_cache_bytes = 8 * page_bytes;
    pool = 4;
    tokens = 150;
    prompts = {{some_tokens(3 * pool * kPageTokens - tokens)}};
  }
  Engine tight = model.engine(target, 1, 128, pool);
  const std::vector<Run> runs = tight.generate(prompts, for_tokens(tokens));
  const std::vector<Run> expected = roomy.generate(prompts, for_tokens(tokens));
  for (std::size_t i = 0; i < runs.size(); ++i) {
    CHECK(runs[i].node().output().logprobs == expected[i].node().output().logprobs);
  }
  const Stats stats = tight.stats();
  CHECK(stats.tokens_recomputed == 0);
  CHECK((prompts.size() == 1 ? stats.host_bytes : stats.host_hits + stats.disk_hits) > 0);
  CHECK(stats.suspensions > (prompts.size() == 1 ? -1 : 0));
}

TEST_CASE("latent pages keep their bits on the host, on the disk and in a remote store") {
  TinyModel model(24, 2, 1, 8, DType::kBf16, true);
  model.make_mixture();
  const Target target = targets().front();
  const TemporaryFolder folder;
  const Tokens prompt = some_tokens(4 * kPageTokens + 5);
  Engine alone = model.engine(target);
  const Output expected = generate(alone, prompt, for_tokens(3));
  int pool = 64;
  SUBCASE("host") { model.options.host_cache_bytes = 8 * alone.stats().page_bytes, pool = 2; }
  SUBCASE("disk") { model.options.disk_cache = folder.path; }
  SUBCASE("remote") { model.options.remote_store = std::make_shared<MemoryStore>(); }
  model.options.remote_timeout_seconds = 600;
  if (model.options.remote_store) {
    model.engine(target).prefill(prompt).published_tokens();
  } else if (pool > 2) {
    Engine first = model.engine(target);
    generate(first, prompt, for_tokens(1));
    first.close();
  }
  Engine engine = model.engine(target, 1, 128, pool);
  const Output output = generate(engine, prompt, for_tokens(3));
  CHECK(output.logprobs == expected.logprobs);
  CHECK((pool == 2 ? engine.stats().host_bytes : output.usage.cached_tokens) >= 4 * kPageTokens);
}

TEST_CASE("a prompt goes from one GPU to another through a remote store") {
  TinyModel model(24, 2, 1, 8, DType::kBf16, true);
  const Target target = targets().front();
  const Tokens prompt = some_tokens(3 * kPageTokens + 5);
  Engine alone = model.engine(target);
  model.options.remote_store = std::make_shared<MemoryStore>();
  model.options.remote_timeout_seconds = 600;
  CHECK(model.engine(target).prefill(prompt).published_tokens() == 3 * kPageTokens);
  Engine other = model.engine(target);
  const Output output = generate(other, prompt, for_tokens(4));
  CHECK(output.usage.cached_tokens == 3 * kPageTokens);
  CHECK(output.logprobs == generate(alone, prompt, for_tokens(4)).logprobs);
}

TEST_CASE("the start-up check raises no false alarm, for any head or precision") {
  for (const auto& [heads, kv_heads, head_dim] : {std::tuple{9, 3, 64}, {28, 4, 128}, {4, 4, 80}}) {
    for (const int int8 : {0, 1, 2, 3}) {
      TinyModel model(8, heads, kv_heads, head_dim, DType::kBf16, head_dim == 128);
      model.options.device = "cuda";
      model.options.kv_cache_bytes = 1 << 20;
      model.options.prefill_chunk = 1;
      model.options.weights = int8 % 2 == 1 ? Precision::kInt8 : Precision::kAuto;
      model.options.kv_dtype = int8 / 2 == 1 ? Precision::kInt8 : Precision::kAuto;
      CHECK_NOTHROW(choose_backends(model.spec, model.weights, model.options).target);
    }
  }
  TinyModel model(8, 4, 2, 64, DType::kBf16, false);
  in_each_precision(model);
  if (model.weights.embedding.weight.quantised)
    model.spec.quantisation = {.schemes = published_schemes()};
  model.options.device = "cuda";
  model.options.kv_cache_bytes = 1 << 20;
  model.options.prefill_chunk = 1;
  CHECK_NOTHROW(choose_backends(model.spec, model.weights, model.options).target);
}

TEST_CASE("through the start-up check and the engine, logits are within 1e-2 of the CPU's") {
  for (const int head_dim : {64, 128}) {
    TinyModel model(96, 4, 1, head_dim, DType::kBf16, head_dim == 128);
    model.options.kv_cache_bytes = 4 << 20;
    const auto logprobs_on = [&](const std::string& device) {
      model.options.device = device;
      Engine engine = model.engine(choose_backends(model.spec, model.weights, model.options).target,
                                   model.options);
      CHECK(engine.info().device.starts_with(device));
      return engine.open_tree(some_tokens(300)).node().next_logprobs().values();
    };
    const std::vector<float> expected = logprobs_on("cpu");
    const std::vector<float> actual = logprobs_on("cuda");
    const auto [lowest, highest] = std::ranges::minmax(expected);
    const double error =
        largest_gap(actual, {expected.begin(), expected.end()}) / ((highest - lowest) / 2);
    MESSAGE("head size ", head_dim, ": the largest error is ", error, " of the largest logit");
    CHECK(error <= 1e-2);
  }
}

}  // namespace
}  // namespace reasoning_core::test
