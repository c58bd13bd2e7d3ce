#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>

#include "base/thread_pool.h"

namespace reasoning_core {

// MachineLimits says how much CPU and memory this process may use. The defaults for the number of
// threads and the sizes of the caches are derived from it.
struct MachineLimits {
  // This is the number of physical cores that both the affinity mask and the cgroup's CPU quota
  // allow.
  int cores;
  // This is how much memory can still be allocated, within the cgroup's limit.
  std::size_t memory_bytes;

  // Returns the number of threads to use when the user has not chosen one.
  int threads() const { return std::min(cores, kMaxThreads); }
};

// Reads the limits from proc/ and sys/ under `root`, which lets tests pass a folder of their own.
// `host_cores` is the number of cores before any cgroup's quota applies.
MachineLimits read_machine_limits(const std::filesystem::path& root, int host_cores);
// Reads the limits of the running process.
MachineLimits read_machine_limits();

}  // namespace reasoning_core
