// The conformance suite's targets on the emulator, and what only the emulator can count or break.
#include "backend/choose.h"
#include "emulated.h"
#include "gpu/attention_rig.h"

namespace reasoning_core::test {

cuda::Gpu newest_gpu() {
  emulator::install({.capability = 90});
  return first_gpu();
}

Target sharded_target(int shards) {
  const auto prepare = [=] { emulator::install({.gpus = 4, .capability = shards == 2 ? 90 : 80}); };
  return cuda_target("emulated", false, prepare, shards);
}

std::vector<Target> targets() {
  std::vector<Target> all;
  for (int seed = 1; seed <= std::min(seed_count(2), 12); ++seed) {
    const auto prepare = [=] {
      emulator::install(
          {.seed = static_cast<std::uint64_t>(seed), .capability = seed % 4 < 2 ? 80 : 90});
    };
    all.push_back(cuda_target(concat("emulated, seed ", seed), seed % 2 == 0, prepare));
  }
  return all;
}

namespace {

using doctest::Contains;

std::int64_t kv_bytes_loaded(const ModelSpec& spec, Precision precision,
                             const bench::Branches& tree) {
  bench::AttentionRig rig(spec, first_gpu(), precision, count_of(tree.pages), 16 << 20);
  rig.plan(tree.pages, tree.rows);
  const emulator::Counters before = emulator::counters();
  rig.enqueue(0);
  rig.launcher.submit();
  rig.stream.wait();
  CHECK(emulator::counters().bank_conflicts == before.bank_conflicts);
  return emulator::counters().async_bytes - before.async_bytes;
}

TEST_CASE("attention loads shared pages once for a tile of queries, at Llama-3-8B's head shape") {
  const OnMachine machine({.memory_bytes = 256 << 20});
  ModelSpec spec;
  spec.layers.push_back({AttentionSpec{.heads = 32, .kv_heads = 8, .head_dim = 128}, Absent{}});
  const auto share_of_per_branch = [&](const char* name, const bench::Branches& tree) {
    const double per_branch = 2 * ModelCosts(spec).kv_values * tree.length * count_of(tree.rows);
    const double share = kv_bytes_loaded(spec, Precision::kAuto, tree) / per_branch;
    MESSAGE(std::string(name), ": ", share, " of the bytes of per-branch attention");
    CHECK(share * count_of(tree.rows) >= 1);
    return share;
  };
  using bench::Branches;
  CHECK(share_of_per_branch("64 under 4,000", Branches().grow(1, 4000).grow(64, 1)) <= 1.0 / 6);
  CHECK(share_of_per_branch("8 by 8 under 3,000 and 1,000",
                            Branches().grow(1, 3000).grow(8, 1000).grow(8, 1)) <= 1.0 / 6);
  CHECK(share_of_per_branch("one branch of 4,001", Branches().grow(1, 4001)) <= 1.05);
  CHECK(share_of_per_branch("4 under 70, one by one",
                            Branches().grow(1, 70).grow(4, 1).one_by_one()) == 1);
}

TEST_CASE("latent attention loads a page once for 32 queries, of any heads and branches") {
  const OnMachine machine({.memory_bytes = 256 << 20});
  const auto loads_of_each_page = [](int heads, int branches, Precision precision) {
    ModelSpec spec;
    spec.layers.push_back({tiny_latent(heads, 512, 64, 128, 128, false), Absent{}});
    const auto tree = bench::Branches().grow(1, 1024).grow(branches, 1);
    const double once =
        1.0 * cuda::latent_bytes(512, kv_format(precision)) / kPageTokens * tree.length;
    return static_cast<double>(kv_bytes_loaded(spec, precision, tree)) / once;
  };
  CHECK(loads_of_each_page(32, 1, Precision::kAuto) == doctest::Approx(1).epsilon(0.01));
  CHECK(loads_of_each_page(4, 8, Precision::kInt8) == doctest::Approx(1).epsilon(0.01));
  CHECK(loads_of_each_page(128, 1, Precision::kAuto) == doctest::Approx(4).epsilon(0.01));
}

// In this model, token t chooses the experts t and t + 1, since the router reads a one-hot
// embedding.
TinyModel model_with_known_routes(int experts, int size) {
  TinyModel model(128, 1, 1, 8, DType::kF32, true);
  model.set_layers(
      {{Absent{}, ExpertsSpec{.routing = {.experts = experts, .chosen = 2}, .size = size}},
       {tiny_attention(1, 1, 8, false), Absent{}}});
  const auto ones_at = [](Tensor& tensor, bool (*is_one)(std::size_t row, std::size_t column)) {
    tensor.dtype = DType::kF32;
    tensor.read = [=](std::uint64_t offset, std::size_t bytes, void* out) {
      for (std::size_t i = 0, at = offset / sizeof(float); i < bytes / sizeof(float); ++i, ++at)
        static_cast<float*>(out)[i] = is_one(at / 128, at % 128) ? 1 : 0;
    };
  };
  ones_at(model.weights.embedding.weight, [](auto token, auto dim) { return token == dim; });
  ones_at(std::get<ExpertsWeights>(model.weights.layers[0].feed_forward).router.weight,
          [](auto expert, auto dim) { return expert == dim || expert == dim + 1; });
  return model;
}

TEST_CASE("a step loads each chosen expert's weights once for each tile of rows, and no other's") {
  const OnMachine machine;
  constexpr int kExperts = 16;
  TinyModel model = model_with_known_routes(kExperts, 128);
  SUBCASE("16-bit") {}
  SUBCASE("int8") { model.options.weights = Precision::kInt8; }
  const LoadPlan plan(model.weights, model.options);
  const auto& first_expert =
      std::get<ExpertsWeights>(model.weights.layers[0].feed_forward).routed[0];
  const std::int64_t expert_bytes =
      3 * cuda::packed_bytes(plan.encoding_of(first_expert.up), 128, 128);
  const auto backend = model.backend(cuda_target("", false), 16);
  // Steps of as many rows load the same inputs and dense weights, whichever experts they choose.
  const auto bytes_loaded = [&](int rows, Token (*token_at)(int)) {
    Step step;
    for (int page = 0; page < pages_for(rows); ++page) step.pages.push_back({page, page - 1});
    for (int row = 0; row < rows; ++row)
      step.rows.push_back({token_at(row), row, row / kPageTokens, true});
    const std::int64_t before = emulator::counters().async_bytes;
    backend->launch(step);
    backend->wait();
    return emulator::counters().async_bytes - before;
  };
  const auto same = [](int /*row*/) { return 0; };
  const auto spread = [](int row) { return 2 * row % kExperts; };
  // Two experts have a tile each, against ten and against all sixteen.
  CHECK(bytes_loaded(5, spread) - bytes_loaded(5, same) == (10 - 2) * expert_bytes);
  CHECK(bytes_loaded(16, spread) - bytes_loaded(16, same) == (16 - 2) * expert_bytes);
  // Two experts have two tiles of 16 rows each, and then three of 64 rows each.
  CHECK(bytes_loaded(17, spread) - bytes_loaded(17, same) == (16 - 4) * expert_bytes);
  CHECK(bytes_loaded(130, spread) - bytes_loaded(130, same) == (16 - 6) * expert_bytes);
  // One row loads its two experts, and less than one more for all the rest of the model.
  const std::int64_t others = bytes_loaded(1, same) - 2 * expert_bytes;
  CHECK(others > 0);
  CHECK(others < 3 * cuda::packed_bytes({}, 128, 128));
}

struct EmulatedModel : TinyModel {
  EmulatedModel() : TinyModel(24, 2, 1, 8, DType::kBf16, true) {
    options.device = "cuda";
    options.prefill_chunk = 64;
    options.max_batch = 8;
    options.host_cache_bytes = 1 << 20;
    options.on_warning = [this](const std::string& message) { warnings.push_back(message); };
  }

  Engine load() const { return engine(choose_backends(spec, weights, options).target, options); }
  Engine load_unchecked() const {
    return engine(cuda::make_backend({first_gpu()}, spec, weights, options), options);
  }

  std::vector<std::string> warnings;
};

TEST_CASE("no shape or precision has a bank conflict in ldmatrix") {
  const std::int64_t before = emulator::counters().bank_conflicts;
  for (const int head_dim : {64, 128}) {
    for (const Precision precision : {Precision::kAuto, Precision::kInt8}) {
      TinyModel model(24, 1, 1, head_dim, DType::kBf16, false);
      model.options.weights = model.options.kv_dtype = precision;
      Engine engine = model.engine(cuda_target("", true), 1, 70);
      generate(engine, some_tokens(110), for_tokens(2));
    }
  }
  CHECK(emulator::counters().bank_conflicts == before);
}

TEST_CASE("a decoding step is one upload, one graph and a few bytes back, and allocates nothing") {
  const OnMachine machine({.memory_bytes = 16 << 20});
  EmulatedModel model;
  SUBCASE("dense") {}
  SUBCASE("experts and latent attention") { model.make_mixture(); }
  Engine engine = model.load_unchecked();
  const emulator::Counters loaded = emulator::counters();
  const Node root = engine.open_tree(some_tokens(70)).node();
  std::vector<Node> leaves;
  for (Token token = 0; token < 4; ++token) leaves.push_back(root.append(Tokens{token, 1}).node());

  constexpr int kSteps = 20;
  const std::int64_t steps_before = engine.stats().steps;
  const emulator::Counters before = emulator::counters();
  for (const Run& run : engine.expand(leaves, 1, for_tokens(kSteps))) run.node();
  const emulator::Counters after = emulator::counters();
  REQUIRE(engine.stats().steps - steps_before == kSteps);
  CHECK(after.allocations == loaded.allocations);
  CHECK(after.uploads - before.uploads == kSteps);
  CHECK(after.graph_launches - before.graph_launches == kSteps);
  CHECK(after.kernel_launches == before.kernel_launches);
  CHECK(after.graphs_built - before.graphs_built == 1);
  CHECK(after.node_updates == before.node_updates);
  CHECK(after.bytes_downloaded - before.bytes_downloaded == kSteps * 4 * 8);
}

TEST_CASE("a change of batch size within a graph's range updates no node") {
  const OnMachine machine({.gpus = 2, .capability = 90});
  TinyModel model = model_to_split();
  model.options.max_batch = 8;
  model.options.speculation = Speculation::kOff;
  int shards = 1;
  SUBCASE("dense") {}
  SUBCASE("experts on two GPUs") { add_experts_to_split(model), shards = 2; }
  SUBCASE("latent attention") { model.make_mixture(); }
  SUBCASE("hybrid") { model.make_hybrid(true); }
  Engine engine = model.engine(cuda_target("", false, [] {}, shards), 1, 128, 200);
  // The last prompt's branch starts a new page meanwhile.
  std::vector<Node> leaves;
  for (int i = 0; i < 8; ++i)
    leaves.push_back(engine.open_tree(some_tokens(i == 7 ? 32 : 3, i)).node());
  const auto decode = [&](int batch) {
    for (const Run& run : engine.expand(std::span(leaves).last(batch), 1, for_tokens(2)))
      run.node();
  };
  decode(8);
  const emulator::Counters before = emulator::counters();
  for (const int batch : {5, 7}) decode(batch);
  CHECK(emulator::counters().graph_launches - before.graph_launches == 4);
  CHECK(emulator::counters().graphs_built == before.graphs_built);
  CHECK(emulator::counters().node_updates == before.node_updates);
}

TEST_CASE("a missing wait between GPUs is caught") {
  TinyModel model = model_to_split();
  model.set_layers({model.spec.layers.front()});
  const auto result_with = [&](const emulator::Machine& machine) {
    const OnMachine installed(machine);
    Engine engine = model.engine(cuda_target("", false, [] {}, 2));
    Output output;
    message_of([&] { output = generate(engine, {1, 2, 3}, for_tokens(2)); });
    return output.logprobs;
  };
  const std::vector<float> expected = result_with({.gpus = 2});
  REQUIRE(expected.size() == 2);
  // One step is launched kernel by kernel and the others are graphs. In each, the second GPU's wait
  // for the output of the first's attention is lost.
  for (const auto skipped : {&emulator::Machine::skipped_wait, &emulator::Machine::skipped_edge}) {
    int caught = 0;
    for (std::uint64_t seed = 0; seed < 6; ++seed) {
      emulator::Machine machine{.seed = seed, .gpus = 2};
      machine.*skipped = skipped == &emulator::Machine::skipped_wait ? 3 : 1;
      caught += result_with(machine) != expected ? 1 : 0;
    }
    MESSAGE(caught, " of 6 seeds");
    CHECK(caught > 0);
  }
}

TEST_CASE("the pool is sized from free memory, and what does not fit says what to lower") {
  constexpr std::size_t kMemory = 32 << 20;
  const OnMachine machine({.memory_bytes = kMemory});
  EmulatedModel model;
  const std::size_t pool = model.load_unchecked().info().kv_cache_bytes;
  CHECK(pool > kMemory * 0.75);
  CHECK(pool < kMemory * 0.9);
  const auto refusal = [&] {
    return doctest::String(message_of([&] { model.load_unchecked(); }).c_str());
  };
  model.options.kv_cache_bytes = kMemory;
  CHECK(refusal() == Contains("kv_cache is 32"));
  emulator::install({.memory_bytes = 4 << 20});
  model.options.prefill_chunk = 4096;
  CHECK(refusal() == Contains("Lower kv_cache, prefill_chunk"));
  emulator::install({.memory_bytes = 100'000});
  CHECK(refusal() == Contains("so use a smaller model"));
}

TEST_CASE("a default host cache that cannot be pinned shrinks, and a chosen one is refused") {
  for (const std::size_t pinnable : {std::size_t{3} << 20, std::size_t{0}}) {
    const OnMachine machine({.memory_bytes = 16 << 20, .pinnable_bytes = pinnable});
    EmulatedModel model;
    model.options.host_cache_bytes.reset();
    Engine engine = model.load_unchecked();
    CHECK(engine.info().host_cache_bytes <= pinnable);
    CHECK(engine.info().host_cache_bytes >= pinnable / 2);
    CHECK(generate(engine, {1, 2}, for_tokens(2)).tokens.size() == 2);
    REQUIRE(model.warnings.size() == 1);
    CHECK(doctest::String(model.warnings[0].c_str()) == Contains("could not be pinned"));
    model.options.host_cache_bytes = 4 << 20;
    model.options.kv_cache_bytes = 1 << 19;
    engine.close();
    CHECK(doctest::String(message_of([&] { model.load_unchecked(); }).c_str()) ==
          Contains("cannot pin 4"));
  }
}

TEST_CASE("whichever allocation fails, loading is refused and nothing leaks") {
  EmulatedModel model;
  model.options.kv_cache_bytes = 1 << 20;
  int failures = 0;
  for (;; ++failures) {
    const OnMachine machine;
    emulator::fail_allocation_after(failures);
    const auto code = error_of([&] { model.load_unchecked(); });
    if (!code) break;
    CHECK(code == ErrorCode::kCapacity);
  }
  CHECK(failures > 30);
}

TEST_CASE("a step that runs out of memory fails its runs, and the engine goes on") {
  const OnMachine machine;
  TinyModel model(24, 2, 1, 8, DType::kBf16, true);
  Engine roomy = model.engine(cuda_target("", false));
  const Output expected = generate(roomy, some_tokens(40), for_tokens(3));
  for (int allocation = 0; allocation < 7; ++allocation) {
    Engine engine = model.engine(cuda_target("", true));
    emulator::fail_allocation_after(allocation);
    CHECK(error_of([&] { generate(engine, some_tokens(40), for_tokens(3)); }) ==
          ErrorCode::kInternal);
    CHECK(generate(engine, some_tokens(40), for_tokens(3)).logprobs == expected.logprobs);
  }
}

TEST_CASE("a GPU that cannot be used is an error for cuda, and for auto a warning if it is there") {
  struct Case {
    emulator::Machine machine;
    const char* cause;
    bool warns;
    int rotary_dim = 0;
  };
  for (const Case& bad :
       std::vector<Case>{{{.driver_version = 0}, "no NVIDIA driver", false},
                         {{.gpus = 0}, "sees no GPU", false},
                         {{.driver_version = 11080}, "is for CUDA 11.8", true},
                         {{.capability = 75}, "is sm_75", true},
                         {{}, "rotary size is 66", true, 66},
                         {{.mma_gain = 1.02F}, "differ from the CPU's", true},
                         {{.mma_gain = NAN}, "start-up check", true},
                         {{.first_column_gain = 1.0001F}, "depend on the batch", true}}) {
    INFO(std::string(bad.cause));
    const OnMachine machine(bad.machine);
    EmulatedModel model;
    model.spec = TinyModel(24, 2, 1, 8, DType::kBf16, true).spec;
    if (bad.rotary_dim > 0)
      model.spec.layers[0].mixer = tiny_latent(2, 8, bad.rotary_dim, 4, 4, false);
    model.weights = find_weights(model.spec, RandomTensors(1));
    CHECK(error_of([&] { model.load(); }) == ErrorCode::kDevice);
    model.options.device = "auto";
    CHECK(model.load().info().device == "cpu");
    REQUIRE(model.warnings.size() == (bad.warns ? 1 : 0));
    model.options.device = "cuda";
    const std::string message = bad.warns ? model.warnings[0] : message_of([&] { model.load(); });
    CHECK(doctest::String(message.c_str()) == Contains(bad.cause));
  }
}

TEST_CASE("any GPU can be named, and the caller keeps its current one") {
  const OnMachine machine({.gpus = 2, .memory_bytes = 16 << 20});
  EmulatedModel model;
  model.options.device = "cuda:1";
  Engine engine = model.load();
  CHECK(engine.info().device == "cuda:1");
  CHECK(generate(engine, {1, 2}, for_tokens(2)).tokens.size() == 2);
  int current = -1;
  cuda::check(cudaGetDevice(&current), "asking");
  CHECK(current == 0);
  for (const char* device : {"cuda:2", "cuda:0,2"}) {
    model.options.device = device;
    CHECK(error_of([&] { model.load(); }) == ErrorCode::kDevice);
  }
  for (const char* device : {"cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999", "gpu", "",
                             "cuda:0,", "cuda:,1", "cuda:0, 1", "cuda:0,cuda:1"}) {
    model.options.device = device;
    CHECK(error_of([&] { model.load(); }) == ErrorCode::kArgument);
  }
}

TEST_CASE("a model is split across the GPUs that are named, or else the error says why not") {
  const OnMachine machine({.gpus = 2, .memory_bytes = 16 << 20});
  EmulatedModel model;
  model.set_layers({{tiny_attention(2, 2, 8, false), Absent{}}});
  model.options.device = "cuda:1,0";
  const EngineInfo info = model.load().info();
  CHECK(info.device == "cuda:1,0");
  CHECK(info.kv_cache_bytes > 20 << 20);
  model.options.device = "cuda:1,1";
  CHECK(model.load().info().kv_cache_bytes < 12 << 20);
  const auto refusal_of = [&](const char* device) {
    model.options.device = device;
    return doctest::String(message_of([&] { model.load(); }).c_str());
  };
  CHECK(refusal_of("cuda:0,1,0") ==
        Contains("not divide its 2 KV heads. These counts would work: 1, 2."));
  CHECK(refusal_of("cuda:0,0,0,0,0,0,0,0,0") == Contains("at most 8 GPUs"));
  emulator::install({.gpus = 2, .has_peer_access = false});
  CHECK(refusal_of("cuda:0,1") == Contains("cuda:0 has no peer access to cuda:1"));
}

TEST_CASE("a weight that float16 cannot hold is refused") {
  const OnMachine machine;
  for (const float weight : {1e5F, NAN}) {
    EmulatedModel model;
    fill(model.mlp(1).down.weight, weight);
    CHECK(error_of([&] { model.load_unchecked(); }) == ErrorCode::kModel);
  }
}

}  // namespace
}  // namespace reasoning_core::test
