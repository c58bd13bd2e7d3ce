#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>

#include "base/fail.h"
#include "base/machine.h"
#include "base/thread_pool.h"
#include "support.h"

namespace reasoning_core::test {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMiB = std::size_t{1} << 20;

MachineLimits limits_with(const std::vector<std::pair<std::string, std::string>>& files) {
  const fs::path root = fs::temp_directory_path() / concat("reasoning-core-test-", ::getpid());
  fs::create_directories(root / "proc");
  std::ofstream(root / "proc/meminfo") << "MemTotal: 9000000 kB\nMemAvailable: 8388608 kB\n";
  for (const auto& [name, contents] : files) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << contents;
  }
  const MachineLimits limits = read_machine_limits(root, 64);
  fs::remove_all(root);
  return limits;
}

TEST_CASE("a cgroup of 2.5 CPUs and 512 MiB gives two threads and what is left of the memory") {
  MachineLimits limits{};
  SUBCASE("version 2, limited by an ancestor") {
    limits = limits_with({{"proc/self/cgroup", "0::/pod/app\n"},
                          {"sys/fs/cgroup/pod/cpu.max", "250000 100000\n"},
                          {"sys/fs/cgroup/pod/memory.max", "536870912\n"},
                          {"sys/fs/cgroup/pod/memory.stat", "anon 12582912\nfile 400000000\n"},
                          {"sys/fs/cgroup/pod/app/cpu.max", "max 100000\n"},
                          {"sys/fs/cgroup/pod/app/memory.max", "max\n"}});
  }
  SUBCASE("version 1, mounted at the container's own group") {
    limits = limits_with({{"proc/self/cgroup", "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n"},
                          {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "250000\n"},
                          {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
                          {"sys/fs/cgroup/memory/memory.limit_in_bytes", "536870912\n"},
                          {"sys/fs/cgroup/memory/memory.stat", "total_rss 12582912\n"}});
  }
  CHECK(limits.cores == 2);
  CHECK(limits.memory_bytes == 500 * kMiB);
}

TEST_CASE("without a quota the host's limits apply, and half a CPU is one thread") {
  const MachineLimits open = limits_with({});
  CHECK(open.cores == 64);
  CHECK(open.memory_bytes == 8192 * kMiB);
  CHECK(limits_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "50000 100000"}})
            .cores == 1);
}

TEST_CASE("the pool runs each task once, with far more threads than cores too") {
  for (const int threads : {1, 2, 24}) {
    ThreadPool pool(threads);
    for (int loop = 0; loop < 2000; ++loop) {
      std::vector<int> calls(loop % 37);
      pool.run(count_of(calls),
               [&](int task, int thread) { calls[task] += thread < threads ? 1 : 9; });
      REQUIRE(std::ranges::count(calls, 1) == count_of(calls));
    }
  }
}

TEST_CASE("an idle pool sleeps, wakes again, and passes on an exception") {
  ThreadPool pool(2);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::atomic<int> arrived{0};
  const auto meet_then_throw = [&](int /*task*/, int thread) {
    ++arrived;
    while (arrived < 2) std::this_thread::yield();
    if (thread == 1) fail(ErrorCode::kModel, "from a worker");
  };
  CHECK(error_of([&] { pool.run(2, meet_then_throw); }) == ErrorCode::kModel);
  pool.run(2, [&](int /*task*/, int /*thread*/) { ++arrived; });
  CHECK(arrived == 4);
}

}  // namespace
}  // namespace reasoning_core::test
