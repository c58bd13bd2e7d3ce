// However work is dealt out to blocks, and whichever instructions they use, the bits are the same.
// These tests run on the emulator and on a GPU.
#include "cuda_target.h"
#include "gpu/attention_rig.h"
#include "gpu/noise.h"

namespace reasoning_core::test {
namespace {

template <class Item>
std::vector<Item> from_gpu(const void* start, std::size_t count, const cuda::Stream& stream) {
  cuda::PinnedMemory pinned;
  pinned.grow_to(count * sizeof(Item));
  stream.download(pinned.data(), start, count * sizeof(Item));
  stream.wait();
  return {pinned.data<Item>(), pinned.data<Item>() + count};
}

void compare_tiles(const cuda::Gpu& gpu, WeightFormat format, cuda::OperandType type) {
  constexpr int kRows = 270;
  const int outputs = has_time() ? 1024 : 128;
  const int inputs = has_time() ? 4096 : 384;
  const cuda::Stream stream;
  const cuda::DeviceMemory weights(cuda::packed_bytes({format}, outputs, inputs));
  cuda::OperandBuffer in;
  cuda::BufferOf<float> out;
  in.type = type;
  in.reserve(kRows, inputs, stream);
  out.reserve(kRows, outputs, stream);
  bench::fill_with_noise(weights.data(), weights.size(), stream, 1);
  bench::fill_with_noise(in.rows().data, sizeof(cuda::Half) * kRows * inputs, stream, 2);
  const cuda::Matmul product{.matrix = {.data = weights.data(),
                                        .outputs = outputs,
                                        .inputs = inputs,
                                        .panels = outputs / cuda::kPanelOutputs,
                                        .format = format},
                             .in = in.operands(),
                             .out = out.rows(),
                             .hidden = {},
                             .epilogue = cuda::Epilogue::kStore,
                             .rows = kRows,
                             .in_scale = 1,
                             .group_bytes = cuda::group_bytes(format)};
  const auto result_of = [&](const cuda::Launch& launch) {
    cuda::check(
        cudaMemsetAsync(out.rows().data, 0xFF, sizeof(float) * kRows * outputs, stream.get()),
        "poisoning");
    cuda::LaunchQueue queue(stream, gpu);
    queue.add(launch);
    cuda::Launcher({&queue}).submit();
    return from_gpu<float>(out.rows().data, kRows * outputs, stream);
  };

  const std::vector<float> expected = result_of(cuda::launch_of(product, 0));
  CHECK(std::ranges::count(expected, 0.0F) < kRows);
  for (int tile = 1; tile < count_of(cuda::kWarpTiles); ++tile) {
    INFO("the warps' tile ", tile);
    CHECK((result_of(cuda::launch_of(product, tile)) == expected));
  }
  for (int tile = 0; gpu.is_hopper() && tile < count_of(cuda::kWarpgroupTiles); ++tile) {
    INFO("the warpgroups' tile ", tile);
    const cuda::TensorMap map =
        cuda::map_operands(product.in, kRows, cuda::kWarpgroupTiles[tile].rows);
    CHECK((result_of(cuda::warpgroup_launch_of(product, tile, map, 1)) == expected));
  }
}

TEST_CASE("every tile of a product gives the same bits, for each format and type") {
  const cuda::Gpu gpu = newest_gpu();
  compare_tiles(gpu, cuda::kF16Format, cuda::OperandType::kF16);
  compare_tiles(gpu, cuda::kBf16Format, cuda::OperandType::kBf16);
  for (int index = 0; index < kQuantisedFormatCount; index += has_time() ? 1 : 7) {
    INFO("format ", index);
    compare_tiles(gpu, kQuantisedFormats[index],
                  index % 2 == 0 ? cuda::OperandType::kF16 : cuda::OperandType::kBf16);
  }
}

struct Dealing {
  int capability, multiprocessors;
  std::size_t wave_bytes;
  bool as_graph;
};

std::vector<cuda::Half> attend_as(const Dealing& dealing, cuda::Gpu gpu, const ModelSpec& spec,
                                  const bench::Branches& tree, int slots) {
  gpu.capability = std::min(gpu.capability, dealing.capability);
  gpu.multiprocessors = dealing.multiprocessors;
  bench::AttentionRig rig(spec, gpu, Precision::kAuto, slots, dealing.wave_bytes);
  const int rows = count_of(tree.rows);
  rig.plan(tree.pages, tree.rows);
  rig.fill_with_noise(rows);
  rig.queue.start(dealing.as_graph ? rows : 0);
  rig.enqueue(0);
  rig.launcher.submit();
  return from_gpu<cuda::Half>(rig.out.rows().data, rows * rig.out.rows().stride, rig.stream);
}

TEST_CASE("every schedule of attention gives the bits of each row reading by itself") {
  const cuda::Gpu gpu = newest_gpu();
  using bench::Branches;
  const Branches tree =
      Branches::prompt(550, 45).beside(Branches().grow(1, 500).grow(2, 3).grow(6, 40));
  const int slots = count_of(tree.pages);
  for (const auto& [head_dim, window] : {std::pair{128, kNoWindow}, {48, 270}}) {
    ModelSpec spec;
    spec.layers.push_back(
        {AttentionSpec{.heads = 6, .kv_heads = 1, .head_dim = head_dim, .window = window},
         Absent{}});
    const auto expected = attend_as({80, 4, 1 << 20, false}, gpu, spec, tree.one_by_one(), slots);
    CHECK(std::ranges::none_of(expected, [](cuda::Half x) { return std::isnan(f16_to_float(x)); }));
    // One multiprocessor takes the prompt's tiles whole, and many share out their spans.
    for (const Dealing& dealing : {Dealing{80, 1, 1 << 20, false},
                                   {80, 50, 0, true},
                                   {90, 1, 0, true},
                                   {90, 50, 1 << 20, false}}) {
      INFO("heads of ", head_dim, ", sm_", dealing.capability, ", ", dealing.multiprocessors);
      CHECK((attend_as(dealing, gpu, spec, tree, slots) == expected));
    }
  }
}

}  // namespace
}  // namespace reasoning_core::test
