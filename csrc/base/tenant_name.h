#pragma once

#include <string>

namespace reasoning_core {

// A namespace may end in a zero byte and a salt. The salt divides the cache and nothing else, so
// quotas and fair shares go by the name before it.
inline std::string tenant_name(const std::string& cache_namespace) {
  return cache_namespace.substr(0, cache_namespace.find('\0'));
}

}  // namespace reasoning_core
