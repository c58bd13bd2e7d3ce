// A trainer's use of the emulated GPU: its memory, and tensors that are on it.
#include "backend/cuda/gpu.h"
#include "emulated.h"
#include "model/dlpack.h"
#include "model/given_tensors.h"

namespace reasoning_core::test {
namespace {

TEST_CASE("sleeping frees the pool and the matrices, and a failed wake can be tried again") {
  const OnMachine machine;
  TinyModel model(24, 2, 1, 8, DType::kBf16, false);
  model.make_mixture();
  Engine engine = model.engine(cuda_target("emulated", true));
  const Output before = generate(engine, some_tokens(5), for_tokens(2));
  const std::size_t awake = cuda::free_for_each(std::array{first_gpu()});
  engine.sleep();
  const EngineInfo info = engine.info();
  CHECK(cuda::free_for_each(std::array{first_gpu()}) - awake >
        info.kv_cache_bytes + info.weight_bytes * 9 / 10);
  // The trainer's memory takes the place of the matrices, so they come back at other addresses.
  std::vector<cuda::DeviceMemory> trainers(20);
  for (cuda::DeviceMemory& memory : trainers) memory.grow_to(1 << 15);
  emulator::fail_allocation_after(3);
  CHECK(error_of([&] { engine.wake(); }) == ErrorCode::kCapacity);
  engine.wake();
  check_same(generate(engine, some_tokens(5), for_tokens(2)), before);
}

TEST_CASE("a tensor on a GPU is read in any layout, across the chunks in which it is copied") {
  const OnMachine machine;
  constexpr std::int64_t kRows = 1100;
  constexpr std::int64_t kColumns = 1000;
  std::vector<float> values(kRows * kColumns);
  std::iota(values.begin(), values.end(), 0.0F);
  const cuda::Stream stream;
  cuda::PinnedMemory pinned;
  pinned.grow_to(values.size() * sizeof(float));
  std::ranges::copy(values, pinned.data<float>());
  const cuda::DeviceMemory memory(pinned.size());
  stream.upload(memory.data(), pinned.data(), pinned.size());
  stream.wait();

  const auto read = [&](std::array<std::int64_t, 2> shape, const std::int64_t* strides) {
    const DlTensor tensor{memory.data(),
                          DlTensor::DeviceType::kCuda,
                          0,
                          2,
                          DlTensor::TypeCode::kFloat,
                          32,
                          1,
                          shape.data(),
                          strides,
                          0};
    const NamedTensor named{"a", &tensor};
    return open_given_tensors({&named, 1}, cuda::read_gpu_memory)->get("a").elements<float>();
  };
  CHECK(read({kRows, kColumns}, nullptr) == values);
  const std::int64_t turned[] = {1, kColumns};
  const std::vector<float> columns = read({3, kRows}, turned);
  for (const std::int64_t row : {std::int64_t{0}, kRows - 1})
    CHECK(columns[2 * kRows + row] == values[row * kColumns + 2]);
}

}  // namespace
}  // namespace reasoning_core::test
