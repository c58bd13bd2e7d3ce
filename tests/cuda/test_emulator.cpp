// The emulator must catch each of these planted bugs, whatever the seed.
#include <unistd.h>

#include "emulated.h"
// After CUDA's own headers, whose keywords it redefines.
#include "backend/cuda/kernels/warpgroup.h"

namespace reasoning_core::test {
namespace {

using namespace cuda;

enum class Bug : std::int64_t {
  kNone,
  kNoBarrier,
  kNoCopyWait,
  kStageReusedEarly,
  kReadPastEnd,
  kCopyPastEnd,
  kSharedPastEnd,
  kMisaligned,
  kBarrierInBranch,
  kShuffleInBranch,
  kNoStreamWait,
  kNoHostWait,
  kNoSharedAttribute,
};

constexpr int kThreads = 64;
constexpr int kRounds = 2;
constexpr int kWords = 4 * kThreads * kRounds;

struct Job {
  const Word* in;
  Word* out;
  Bug bug;
};

// Each thread stages a chunk, and reports the first word of the chunk of a thread in the other
// warp.
void swap_kernel(const Job job) {
  const int thread = thread_index();
  std::byte* own = shared_memory() + thread * kChunkBytes;
  for (int round = 0; round < kRounds; ++round) {
    const int chunk = round * kThreads + thread;
    copy_async(own + (job.bug == Bug::kSharedPastEnd ? kChunkBytes : 0),
               job.in + 4 * (chunk + (job.bug == Bug::kCopyPastEnd ? 1 : 0)));
    commit_copies();
    if (job.bug != Bug::kNoCopyWait) wait_for_copies<0>();
    if (job.bug == Bug::kBarrierInBranch && warp_index() == 0) {
      sync_block();
    } else if (job.bug != Bug::kNoBarrier) {
      sync_block();
    }
    job.out[chunk] = load<Word>(shared_memory() + (thread ^ kWarpLanes) * kChunkBytes);
    if (job.bug != Bug::kStageReusedEarly) sync_block();
  }
  // These three give the right output on a forgiving machine.
  if (job.bug == Bug::kReadPastEnd)
    static_cast<void>(*static_cast<const volatile Word*>(job.in + kWords));
  if (job.bug == Bug::kMisaligned) store(own, load<Chunk>(job.in + 1));
  if (job.bug == Bug::kShuffleInBranch && lane_index() < 16) shuffle_xor(thread, 1);
}

// "wrong", a fault's message, or nothing.
std::string outcome_of(Bug bug) {
  const Stream copier;
  const Stream computer;
  const DeviceMemory in(kWords * sizeof(Word));
  const DeviceMemory out(kThreads * kRounds * sizeof(Word));
  PinnedMemory host_in;
  PinnedMemory host_out;
  host_in.grow_to(in.size());
  host_out.grow_to(out.size());
  std::iota(host_in.data<Word>(), host_in.data<Word>() + kWords, 0);
  const Event uploaded;
  copier.upload(in.data(), host_in.data(), in.size());
  uploaded.record(copier);
  if (bug != Bug::kNoStreamWait)
    check(cudaStreamWaitEvent(computer.get(), uploaded.get()), "waiting");

  Job job{in.data<Word>(), out.data<Word>(), bug};
  void* arguments[] = {&job};
  const std::size_t shared = bug == Bug::kNoSharedAttribute ? 64 << 10 : kThreads * kChunkBytes;
  const std::string fault = message_of([&] {
    const cudaLaunchConfig_t launch{1, kThreads, shared, computer.get(), nullptr, 0};
    check(cudaLaunchKernelExC(&launch, handle_of(swap_kernel), arguments), "launching");
    computer.download(host_out.data(), out.data(), out.size());
    if (bug != Bug::kNoHostWait) computer.wait();
  });
  if (!fault.empty()) return fault;
  for (Word chunk = 0; chunk < kThreads * kRounds; ++chunk) {
    if (host_out.data<Word>()[chunk] != 4 * (chunk ^ kWarpLanes)) return "wrong";
  }
  return {};
}

TEST_CASE("the emulator catches planted bugs") {
  const std::vector<std::pair<Bug, const char*>> symptoms{
      {Bug::kNoBarrier, "wrong"},
      {Bug::kNoCopyWait, "wrong"},
      {Bug::kStageReusedEarly, "wrong"},
      {Bug::kReadPastEnd, "illegal address, in block 0"},
      {Bug::kCopyPastEnd, "the source of a cp.async"},
      {Bug::kSharedPastEnd, "the target of a cp.async"},
      {Bug::kMisaligned, "misaligned address"},
      {Bug::kBarrierInBranch, "divergence"},
      {Bug::kShuffleInBranch, "divergence"},
      {Bug::kNoHostWait, "wrong"},
      {Bug::kNoSharedAttribute, "invalid argument"}};
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    for (const auto& [bug, symptom] : symptoms) {
      INFO("seed ", seed, ", bug ", static_cast<int>(bug));
      const OnMachine machine({.seed = seed});
      CHECK(outcome_of(Bug::kNone) == "");
      CHECK(doctest::String(outcome_of(bug).c_str()) == doctest::Contains(symptom));
    }
    // The copy's stream happens to go first half the time, so this takes a few tries.
    const OnMachine machine({.seed = seed});
    int caught = 0;
    for (int i = 0; i < 16; ++i) caught += outcome_of(Bug::kNoStreamWait) == "wrong" ? 1 : 0;
    CHECK(caught > 0);
  }
}

enum class HopperBug : std::int64_t {
  kNone,
  kNoKernelWait,
  kEarlyCopy,
  kNoPhaseWait,
  kNoArrival,
  kNoProductWait,
  kOneWarpMultiplies
};

struct HopperJob {
  const std::byte* ones;
  float* out;
  HopperBug bug;
};

// A warpgroup multiplies ones by ones, so each sum should be 16.
void ones_kernel(const HopperJob job) {
  const cuda::Ring ring(1, kBlockBytes);
  ring.start(job.bug == HopperBug::kNoArrival ? 2 : 1, 1);
  if (job.bug != HopperBug::kEarlyCopy && job.bug != HopperBug::kNoKernelWait)
    wait_for_earlier_kernels();
  if (job.bug == HopperBug::kNoKernelWait) return;
  if (thread_index() == 0) {
    arrive_and_expect(ring.filled(), kBlockBytes);
    copy_bulk(ring.stage(), job.ones, kBlockBytes, ring.filled());
  }
  if (job.bug != HopperBug::kNoPhaseWait) ring.wait_until_filled();
  if (job.bug == HopperBug::kOneWarpMultiplies && warp_index() > 0) return;
  const Word ones = pack_halves(1, 1);
  const Word a[4] = {ones, ones, ones, ones};
  float sums[1][4] = {};
  warpgroup_mma<OperandType::kF16, false>(sums, a, describe_tile<8>(ring.stage()));
  commit_products();
  if (job.bug != HopperBug::kNoProductWait) wait_for_products<0>();
  job.out[thread_index()] = sums[0][0];
}

void fill_with_ones_kernel(const HopperJob job) {
  for (int at = 4 * thread_index(); at < kBlockBytes; at += 4 * kWarpLanes)
    store(const_cast<std::byte*>(job.ones) + at, pack_halves(1, 1));
}

std::string outcome_of(HopperBug bug) {
  const Stream stream;
  const DeviceMemory ones(kBlockBytes);
  const DeviceMemory out(kWarpgroupLanes * sizeof(float));
  PinnedMemory host_out;
  host_out.grow_to(out.size());
  const HopperJob job{ones.data(), out.data<float>(), bug};
  LaunchQueue queue(stream, first_gpu());
  queue.add({handle_of(fill_with_ones_kernel), 1, kWarpLanes, 0, job});
  queue.add(
      {handle_of(ones_kernel), 1, kWarpgroupLanes, cuda::Ring::shared_bytes(1, kBlockBytes), job});
  const std::string fault = message_of([&] {
    Launcher({&queue}).submit();
    stream.download(host_out.data(), out.data(), out.size());
    stream.wait();
  });
  return !fault.empty() ? fault : host_out.data<float>()[kWarpgroupLanes - 1] == 16 ? "" : "wrong";
}

TEST_CASE("the emulator catches planted bugs in Hopper's instructions") {
  for (const auto& [bug, symptom] : std::vector<std::pair<HopperBug, const char*>>{
           {HopperBug::kNoKernelWait, "ended without waiting"},
           {HopperBug::kEarlyCopy, "did not wait for the earlier kernels"},
           {HopperBug::kNoPhaseWait, "ended before its bulk copies"},
           {HopperBug::kNoArrival, "deadlock"},
           {HopperBug::kNoProductWait, "ended before its wgmma"},
           {HopperBug::kOneWarpMultiplies, "warps of a warpgroup"}}) {
    const OnMachine machine({.capability = 90});
    CHECK(outcome_of(HopperBug::kNone) == "");
    CHECK(doctest::String(outcome_of(bug).c_str()) == doctest::Contains(symptom));
  }
}

TEST_CASE("the host cannot read the emulated GPU's memory") {
  const OnMachine machine;
  const DeviceMemory memory(64);
  int pipe[2];
  REQUIRE(::pipe(pipe) == 0);
  CHECK(::write(pipe[1], memory.data(), 1) == -1);
  for (const int end : pipe) ::close(end);
}

TEST_CASE("rounding to f16 goes to the nearest, and ties to even") {
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const float low = f16_to_float(bits);
    const float middle = (low + (bits == 0x7bff ? 65536 : f16_to_float(bits + 1))) / 2;
    CHECK(float_to_f16(-low) == (bits | 0x8000));
    CHECK(float_to_f16(std::nextafter(middle, 0.0F)) == bits);
    CHECK(float_to_f16(middle) == bits + bits % 2);
    CHECK(float_to_f16(std::nextafter(middle, kInfinity)) == bits + 1);
  }
  CHECK(float_to_f16(1e30F) == 0x7c00);
  CHECK(std::isnan(f16_to_float(float_to_f16(NAN))));
}

}  // namespace
}  // namespace reasoning_core::test
