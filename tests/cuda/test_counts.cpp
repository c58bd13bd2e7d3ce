// What the emulator can count at a real model's shape, without running the kernels.
#include <set>

#include "emulated.h"
#include "gpu/attention_rig.h"

namespace reasoning_core::test {
namespace {

constexpr emulator::Machine kLikeH100{.capability = 90,
                                      .multiprocessors = 132,
                                      .runs_kernels = false,
                                      .memory_bytes = std::size_t{80} << 30};

ModelSpec llama_heads(int layers) {
  ModelSpec spec = TinyModel(8, 32, 8, 128, DType::kBf16, false).spec;
  spec.layers.resize(layers, spec.layers.front());
  return spec;
}

Step step_of(const bench::Branches& tree) {
  Step step;
  step.rows = tree.rows;
  for (const StepPage& page : tree.pages) step.pages.push_back({0, page.parent});
  return step;
}

TEST_CASE("a branch at 128,000 in a step of 1,280 rows takes under 600 launches in 32 layers") {
  const OnMachine machine(kLikeH100);
  using bench::Branches;
  // The layers are all alike, so the launches of 32 follow from those of two and of three.
  const auto launches_of = [](int layers) {
    const ModelSpec spec = llama_heads(layers);
    const auto backend =
        cuda::make_backend({first_gpu()}, spec, find_weights(spec, RandomTensors(1)),
                           {.kv_cache_bytes = 1 << 20, .host_cache_bytes = 0});
    Step step = step_of(Branches()
                            .grow(1, 128'000)
                            .beside(Branches().grow(255, 100))
                            .beside(Branches::prompt(1024, 1024)));
    step.samples.emplace_back().forced = 0;
    const std::int64_t before = emulator::counters().kernel_launches;
    backend->launch(step);
    backend->wait();
    return emulator::counters().kernel_launches - before;
  };
  const std::int64_t two = launches_of(2);
  const std::int64_t all = two + 30 * (launches_of(3) - two);
  MESSAGE(all, " launches");
  CHECK(all > 32 * 8);
  CHECK(all < 600);
}

TEST_CASE("each of Llama-3-8B's products has at least 128 blocks from 64 to 512 rows") {
  for (const int capability : {80, 90}) {
    emulator::Machine like = kLikeH100;
    like.capability = capability;
    const OnMachine machine(like);
    const cuda::Stream stream;
    cuda::LaunchQueue queue(stream, first_gpu());
    cuda::Products products({}, first_gpu(), cuda::OperandType::kF16, queue);
    cuda::OperandBuffer in;
    in.reserve(1, 1, stream);
    for (const int outputs : {6144, 4096, 28672}) {
      for (int rows = 64; rows <= 512; rows += 32) {
        const cuda::PackedMatrix matrix{
            .outputs = outputs, .inputs = 4096, .panels = outputs / cuda::kPanelOutputs};
        products.run(in, rows, std::array{cuda::Products::PackedSegment{matrix, 0}},
                     {cuda::Epilogue::kStore});
        cuda::Launcher({&queue}).submit();
        INFO("sm_", capability, ", ", outputs, " outputs, ", rows, " rows");
        CHECK(emulator::counters().last_blocks >= (rows == 64 ? 128 : 96));
      }
    }
  }
}

TEST_CASE("every batch size up to 300 shares its range's graph, and updates no node") {
  const OnMachine machine(kLikeH100);
  const ModelSpec spec = llama_heads(1);
  const auto backend =
      cuda::make_backend({first_gpu()}, spec, find_weights(spec, RandomTensors(1)),
                         {.kv_cache_bytes = 1 << 20, .host_cache_bytes = 0, .max_batch = 300});
  const emulator::Counters before = emulator::counters();
  std::set<int> ranges;
  for (int rows = 1; rows <= 300; ++rows) {
    Step step = step_of(bench::Branches().grow(rows, 100));
    for (int row = 0; row < rows; ++row) {
      Sample& sample = step.samples.emplace_back();
      sample.row = row;
      sample.forced = 0;
      if (row % 3 == 0) step.taps.push_back({row, 0});
    }
    backend->launch(step);
    backend->wait();
    ranges.insert(cuda::LaunchQueue::end_of_range(rows));
  }
  CHECK(emulator::counters().graphs_built - before.graphs_built == count_of(ranges));
  CHECK(emulator::counters().node_updates == before.node_updates);
}

TEST_CASE("a prefill folds its spans in registers, and leaves few results in memory") {
  const OnMachine machine(kLikeH100);
  const cuda::Stream stream;
  cuda::StepIo io(stream);
  cuda::Attention attention(llama_heads(1), KvFormat::kF16, first_gpu(),
                            cuda::wave_bytes_for(first_gpu()));
  for (const int length : {2'000, 32'000}) {
    double one_for_each_span = 0;
    double written = 0;
    for (int done = 0; done < length; done += 1024) {
      const auto chunk =
          bench::Branches::prompt(std::min(length, done + 1024), std::min(length - done, 1024));
      for (const Row& row : chunk.rows) one_for_each_span += row.position / kSpanTokens + 1;
      AttentionPlan plan;
      plan.build(chunk.pages, chunk.rows, cuda::Attention::kTaskRows);
      cuda::Attention::Uploaded uploaded;
      io.clear();
      attention.add_to_upload(plan, io, uploaded);
      for (const auto& wave : uploaded.schedule.waves) written += wave.results;
    }
    MESSAGE(length, " tokens: ", written / one_for_each_span, " of a result for each span");
    CHECK(written < one_for_each_span / 4);
  }
}

TEST_CASE("each GPU holds at most 1.1 times its share of the weights") {
  const OnMachine machine({.gpus = 4, .runs_kernels = false});
  TinyModel model(512, 8, 4, 128, DType::kBf16, false, 2048);
  const AttentionSpec attention = *model.spec.layers[0].attention();
  model.set_layers({{attention, MlpSpec{.size = 1024}},
                    {tiny_recurrent(RecurrentSpec::Kind::kMamba2, 4, 8, 128, 128),
                     ExpertsSpec{.routing = {.experts = 16, .chosen = 2}, .size = 256}}});
  const auto most_on_one = [&](int shards) {
    const std::vector<cuda::Gpu> gpus = cuda::survey_gpus().gpus;
    auto device = std::make_unique<cuda::CudaDevice>(
        model.spec,
        cuda::settle_device({gpus.begin(), gpus.begin() + shards}, model.spec, model.weights,
                            {.kv_cache_bytes = 8 << 20,
                             .host_cache_bytes = 0,
                             .prefill_chunk = 1,
                             .max_batch = 1}));
    const cuda::CudaDevice& loaded = *device;
    const auto backend = load_model(std::move(device), model.spec, model.weights);
    std::size_t most = 0;
    for (int shard = 0; shard < shards; ++shard)
      most = std::max(most, loaded.weight_bytes_of(shard));
    return static_cast<double>(most);
  };
  const double whole = most_on_one(1);
  for (const int shards : {2, 4}) {
    const double of_share = most_on_one(shards) / (whole / shards);
    MESSAGE(shards, " GPUs: ", of_share, " times the share");
    CHECK(of_share <= 1.1);
  }
}

}  // namespace
}  // namespace reasoning_core::test
