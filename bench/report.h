#pragma once

#include <vector>

#include "workloads.h"

namespace reasoning_core::bench {

// Prints the benchmark's results, as text or as JSON. Every figure is the median over the repeats.
void print_report(const EngineInfo& info, const std::vector<ModelResult>& model,
                  const std::vector<HostResult>& host, bool as_json);

}  // namespace reasoning_core::bench
