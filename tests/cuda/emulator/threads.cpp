#include "emulator/threads.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "base/fail.h"
#include "emulator/fiber.h"
#include "emulator/hopper.h"
#include "emulator/memory.h"
#include "emulator/state.h"

namespace reasoning_core::emulator {

Place here;

namespace {

constexpr std::size_t kStackBytes = (64 << 10) + 448;  // The odd part spreads the cache's sets.
constexpr int kChunk = 16;

enum class Waiting { kForWarp, kForBlock, kForOthers, kDone };

struct Thread {
  Fiber fiber;
  int index = 0;
  Thread* next = nullptr;  // The lane that runs when this one stops.
  Waiting waiting = Waiting::kDone;
  Site site;
  Instruction instruction = nullptr;
  void* operands = nullptr;
  std::vector<Copy> copies;
  int commits = 0;
  // This is true while the kernel before this one might still be running.
  bool is_early = false;
};

std::array<Thread, kMostThreads> threads;
int started_threads = 0;
Fiber scheduler;
Thread* running = nullptr;
const Kernel* kernel = nullptr;
const void* arguments = nullptr;
bool overlaps = false;
bool has_waited = false;
bool progressed = false;
thread_local bool in_kernel = false;

void resume(Fiber& from, Thread* thread) {
  running = thread;
  if (thread) here.thread = thread->index;
  from.switch_to(thread ? thread->fiber : scheduler);
}

void stop_thread(Waiting waiting, Site site) {
  running->waiting = waiting;
  running->site = site;
  resume(running->fiber, running->next);
}

void thread_main() {
  Fiber::begin();
  while (true) {
    running->copies.clear();
    running->is_early = overlaps;
    kernel->call(*kernel, arguments);
    stop_thread(Waiting::kDone, {});
  }
}

// Kernels are built to trap on a misaligned access.
class TrapSignals {
 public:
  TrapSignals() {
    struct sigaction action{};
    action.sa_flags = SA_NODEFER;
    action.sa_handler = [](int signal) {
      if (in_kernel && running) trap(signal == SIGSEGV ? "illegal address" : "misaligned address");
      std::signal(signal, SIG_DFL);
    };
    for (std::size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &before_[i]);
    in_kernel = true;
  }
  TrapSignals(const TrapSignals&) = delete;
  TrapSignals& operator=(const TrapSignals&) = delete;
  ~TrapSignals() {
    in_kernel = false;
    for (std::size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &before_[i], nullptr);
  }

 private:
  static constexpr std::array kSignals{SIGSEGV, SIGILL, SIGTRAP};
  std::array<struct sigaction, kSignals.size()> before_{};
};

bool agree(std::span<const Thread> group, int step) {
  const Thread& first = group.front();
  for (std::size_t i = step; i < group.size(); i += step) {
    const Thread& other = group[i];
    if (other.waiting == first.waiting && other.site.line() == first.site.line() &&
        other.site.file_name() == first.site.file_name()) {
      continue;
    }
    const auto where = [](const Thread& thread) {
      if (thread.waiting == Waiting::kDone) return concat("thread ", thread.index, " has returned");
      return concat("thread ", thread.index, " is at ", thread.site.file_name(), ":",
                    thread.site.line());
    };
    state.report(concat("divergence: ", where(first), ", but ", where(other)));
    return false;
  }
  return true;
}

// As far as it can go without the other warps, which gives the most skew.
void run_warp(std::span<Thread> lanes) {
  const auto draw = static_cast<unsigned>(state.random());
  const auto lane_at = [&](unsigned turn) {
    return &lanes[(draw + turn * (draw >> 8 | 1)) % kLanes];
  };
  for (int turn = 0; turn < kLanes; ++turn) {
    lane_at(turn)->next = turn + 1 < kLanes ? lane_at(turn + 1) : nullptr;
  }
  while (state.fault.empty()) {
    resume(scheduler, lane_at(0));
    if (!state.fault.empty() || !agree(lanes, 1) || lanes[0].waiting != Waiting::kForWarp) return;
    void* operands[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) operands[lane] = lanes[lane].operands;
    lanes[0].instruction(operands);
  }
}

std::vector<int> shuffled(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, state.random);
  return order;
}

// Runs each warp until it ends or reaches sync_block().
void run_warps(std::span<Thread> block) {
  std::vector<int> left = shuffled(static_cast<int>(block.size()) / kLanes);
  while (!left.empty() && state.fault.empty()) {
    progressed = false;
    for (const int warp : left) run_warp(block.subspan(warp * kLanes, kLanes));
    const std::size_t stopped = std::erase_if(
        left, [&](int warp) { return block[warp * kLanes].waiting != Waiting::kForOthers; });
    if (stopped == 0 && !progressed) state.report("deadlock at a barrier in shared memory");
    std::ranges::shuffle(left, state.random);
  }
}

void run_block(std::span<Thread> block) {
  std::memset(here.shared.data(), kPoison, here.shared.size());
  do {
    run_warps(block);
  } while (state.fault.empty() && agree(block, kLanes) && block[0].waiting == Waiting::kForBlock);
  end_hopper_block();
}

void start_threads(int count) {
  static std::byte* const stacks = map_guarded(kMostThreads * kStackBytes);
  for (int& index = started_threads; index < count; ++index) {
    threads[index].index = index;
    threads[index].fiber = Fiber(stacks + index * kStackBytes, kStackBytes, thread_main);
  }
}

}  // namespace

void run_kernel(const Kernel& code, const void* values, int blocks, int block_threads,
                int shared_bytes, bool overlaps_last) {
  static std::byte* const shared_end = map_guarded(most_shared_bytes(90)) + most_shared_bytes(90);
  overlaps = overlaps_last;
  has_waited = false;
  here.shared = {shared_end - (shared_bytes + kChunk - 1) / kChunk * kChunk, shared_end};
  kernel = &code;
  arguments = values;
  start_threads(block_threads);
  const TrapSignals traps;
  for (const int block : shuffled(blocks)) {
    here.block = block;
    if (state.fault.empty()) run_block(std::span(threads).first(block_threads));
  }
  if (overlaps && !has_waited) state.report("a kernel ended without waiting for the earlier ones");
  if (!state.fault.empty()) started_threads = 0;  // They stopped half way.
}

void run_in_warp(Instruction instruction, void* operands, Site site) {
  running->instruction = instruction;
  running->operands = operands;
  stop_thread(Waiting::kForWarp, site);
}

void wait_for_block(Site site) { stop_thread(Waiting::kForBlock, site); }

void let_others_run(Site site) { stop_thread(Waiting::kForOthers, site); }
void note_progress() { progressed = true; }
void wait_for_earlier_kernels() {
  running->is_early = false;
  has_waited = true;
}

void trap(const char* what) {
  state.report(concat(what, ", in block ", here.block, ", thread ", here.thread));
  resume(running->fiber, nullptr);
}

std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(static_cast<const std::byte*>(pointer) - here.shared.data());
}

bool is_shared_chunk(const void* address) {
  const auto offset = reinterpret_cast<std::uintptr_t>(address) -
                      reinterpret_cast<std::uintptr_t>(here.shared.data());
  return offset < here.shared.size() && offset % kChunk == 0;
}

void prepare_copy(void* to, const void* from) {
  if (!is_shared_chunk(to)) trap("illegal address: the target of a cp.async");
  if (from) {
    if (!lies_in(Space::kDevice, from, kChunk) && !lies_in(Space::kMapped, from, kChunk))
      trap("illegal address: the source of a cp.async");
    if (reinterpret_cast<std::uintptr_t>(from) % kChunk != 0)
      trap("misaligned address in cp.async");
    if (running->is_early && !was_uploaded(from))
      trap("a copy did not wait for the earlier kernels");
    state.counters.async_bytes += kChunk;
  }
  std::memset(to, kPoison, kChunk);
}

void complete_copy(void* to, const void* from) {
  constexpr std::array<std::byte, kChunk> kZeros{};
  std::memcpy(to, from ? from : kZeros.data(), kChunk);
}

void start_copy(void* to, const void* from) {
  prepare_copy(to, from);
  running->copies.push_back({to, from, running->commits});
}

std::vector<Copy> take_copies() { return std::exchange(running->copies, {}); }

void commit_copies() { ++running->commits; }

void finish_copies(int commits_left) {
  std::erase_if(running->copies, [&](const Copy& copy) {
    if (copy.commit >= running->commits - commits_left) return false;
    complete_copy(copy.to, copy.from);
    return true;
  });
}

}  // namespace reasoning_core::emulator
