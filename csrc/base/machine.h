#pragma once

#include <cstddef>
#include <filesystem>

namespace reasoning_core {

struct MachineLimits {
  int cores;                 // Whole cores, within the affinity mask and the cgroup's quota.
  std::size_t memory_bytes;  // What can still be allocated, within the cgroup's limit.
};

// `root` holds proc/ and sys/. Tests pass a folder of their own.
MachineLimits read_machine_limits(const std::filesystem::path& root, int host_cores);
MachineLimits read_machine_limits();

}  // namespace reasoning_core
