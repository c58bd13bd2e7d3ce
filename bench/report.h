#pragma once

#include <vector>

#include "workloads.h"

namespace reasoning_core::bench {

// Every figure is the median over the repeats.
void print_report(const EngineInfo& info, const std::vector<ModelResult>& model,
                  const std::vector<HostResult>& host, bool as_json);

}  // namespace reasoning_core::bench
