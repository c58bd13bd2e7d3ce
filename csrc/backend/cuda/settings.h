#pragma once

#include <optional>
#include <vector>

#include "backend/cuda/gpu.h"
#include "backend/cuda/layout.h"
#include "backend/load_plan.h"
#include "base/warn.h"

namespace reasoning_core::cuda {

// The engine's options, once the defaults that do not depend on free memory have been resolved.
struct DeviceSettings {
  // This has the GPU of each shard. Several shards may have the same one.
  std::vector<Gpu> gpus;
  // These threads pack the weights while the model loads.
  int threads;
  // The memory for a step of this many rows is taken before the pool's.
  int step_rows;
  // A step of up to this many rows, all with outputs, is launched as a graph.
  int batch;
  std::size_t wave_bytes;
  std::optional<std::size_t> kv_cache_bytes;
  std::optional<std::size_t> host_cache_bytes;
  std::optional<int> host_numa_node;
  bool has_disk;
  bool has_remote;
  LoadPlan weights;
  Precision kv_dtype;
  OperandType operands;
  Warn warn;
};

}  // namespace reasoning_core::cuda
