#include "base/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "base/fail.h"
#include "base/numeric.h"

namespace reasoning_core {
namespace {

namespace fs = std::filesystem;

// Returns the number at position `index` in the file, or nothing if the file is missing or says
// "max" or -1.
std::optional<double> read_number(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  double value = 0;
  for (int i = 0; i <= index; ++i) {
    if (!(file >> value) || value < 0) return std::nullopt;
  }
  return value;
}

// Returns the number after `key` in a file of "key number" lines.
std::optional<double> read_field(const fs::path& path, const std::string& key) {
  std::ifstream file(path);
  double value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) return value;
  }
  return std::nullopt;
}

// Returns the folders of the process's cgroups and of their ancestors, since any of them may set a
// limit.
std::vector<fs::path> cgroup_folders(const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {  // id:controllers:path
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / line.substr(first + 1, second - first - 1));
    for (const fs::path& part : fs::path(line.substr(second + 1)).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

std::optional<double> cpu_quota(const fs::path& cgroup) {
  auto quota = read_number(cgroup / "cpu.max");
  auto period = read_number(cgroup / "cpu.max", 1);
  if (!quota) {
    quota = read_number(cgroup / "cpu.cfs_quota_us");
    period = read_number(cgroup / "cpu.cfs_period_us");
  }
  if (!quota || !period || *period == 0) return std::nullopt;
  return *quota / *period;
}

// Returns how much memory the cgroup can still allocate, if it has a limit. Cached file pages count
// against that limit too, but they are treated as free because the kernel drops them on demand.
std::optional<double> memory_left(const fs::path& cgroup) {
  const fs::path stat = cgroup / "memory.stat";
  if (const auto limit = read_number(cgroup / "memory.max")) {
    return *limit - read_field(stat, "anon").value_or(0) - read_field(stat, "shmem").value_or(0);
  }
  if (const auto limit = read_number(cgroup / "memory.limit_in_bytes")) {
    return *limit - read_field(stat, "total_rss").value_or(0);
  }
  return std::nullopt;
}

std::vector<int> allowed_cpus() {
  std::vector<int> cpus;
#ifdef __linux__
  cpu_set_t mask;
  if (::sched_getaffinity(0, sizeof mask, &mask) == 0) {
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
    }
  }
#endif
  return cpus;
}

// Two hardware threads of one core share its arithmetic units, so they count once.
int allowed_cores() {
  std::set<std::string> cores;
  for (const int cpu : allowed_cpus()) {
    std::ifstream file(
        concat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"));
    std::string siblings;
    cores.insert(file >> siblings ? siblings : std::to_string(cpu));
  }
  return cores.empty() ? static_cast<int>(std::thread::hardware_concurrency()) : count_of(cores);
}

}  // namespace

MachineLimits read_machine_limits(const fs::path& root, int host_cores) {
  double cores = host_cores;
  double memory =
      static_cast<double>(::sysconf(_SC_PHYS_PAGES)) * static_cast<double>(::sysconf(_SC_PAGESIZE));
  if (const auto kib = read_field(root / "proc/meminfo", "MemAvailable:")) memory = *kib * 1024;
  for (const fs::path& cgroup : cgroup_folders(root)) {
    cores = std::min(cores, cpu_quota(cgroup).value_or(cores));
    memory = std::min(memory, memory_left(cgroup).value_or(memory));
  }
  return {std::max(1, static_cast<int>(cores)), static_cast<std::size_t>(std::max(0.0, memory))};
}

MachineLimits read_machine_limits() { return read_machine_limits("/", allowed_cores()); }

}  // namespace reasoning_core
