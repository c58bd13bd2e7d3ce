#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>

#include "base/thread_pool.h"

namespace reasoning_core {

struct MachineLimits {
  int cores;                 // Whole cores, within the affinity mask and the cgroup's quota.
  std::size_t memory_bytes;  // What can still be allocated, within the cgroup's limit.

  // For a user who names no number.
  int threads() const { return std::min(cores, kMaxThreads); }
};

// `root` holds proc/ and sys/. Tests pass a folder of their own.
MachineLimits read_machine_limits(const std::filesystem::path& root, int host_cores);
MachineLimits read_machine_limits();

}  // namespace reasoning_core
