#pragma once

#include <string>

namespace reasoning_core {

// Returns a namespace without its salt. A namespace identifies a tenant, and may end in a zero byte
// and a salt. The salt separates cached KV and nothing else, so quotas and fair shares are keyed by
// the name before it.
inline std::string tenant_name(const std::string& cache_namespace) {
  return cache_namespace.substr(0, cache_namespace.find('\0'));
}

}  // namespace reasoning_core
