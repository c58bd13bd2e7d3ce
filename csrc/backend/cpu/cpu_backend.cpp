#include "backend/cpu/cpu_backend.h"

#include <algorithm>

#include "backend/cpu/dispatch.h"
#include "backend/formats.h"
#include "backend/layers/device_backend.h"
#include "backend/pool_size.h"
#include "base/fail.h"

namespace reasoning_core::cpu {
namespace {

// This much is left for the activations, the logits and the radix tree.
constexpr std::size_t kWorkingBytes = std::size_t{64} << 20;

int size_pool(const PageLayout& layout, const Weights& weights, std::size_t host_bytes,
              const EngineOptions& options, const MachineLimits& limits) {
  const std::size_t page_bytes = layout.page_bytes();
  const std::size_t needed = LoadPlan(weights, options).bytes(packed_bytes) + kWorkingBytes;
  if (needed + 2 * page_bytes > limits.memory_bytes) {
    const std::size_t room =
        limits.memory_bytes - std::min(limits.memory_bytes, kWorkingBytes + 2 * page_bytes);
    fail(ErrorCode::kCapacity, "the model needs ", format_bytes(needed + 2 * page_bytes),
         " of memory, but ", format_bytes(limits.memory_bytes), " is free. ",
         advise_weights(weights, options.weights, packed_bytes, room));
  }
  const std::size_t spare = limits.memory_bytes - needed;
  const std::size_t left = spare - std::min(spare, host_bytes);
  return pool_pages(page_bytes, layout.parts(), options.kv_cache_bytes, left / 2, left);
}

}  // namespace

DeviceSettings settle_device(const ModelSpec& spec, const Weights& weights,
                             const EngineOptions& options, const MachineLimits& limits) {
  const PageLayout layout = page_layout(spec, kv_format(options.kv_dtype));
  const std::size_t page = layout.page_bytes();
  const int on_host = host_pages(page, options.host_cache_bytes.value_or(0), limits.memory_bytes);
  return {.kernels = &chosen_kernels(),
          .threads = options.threads.value_or(limits.threads()),
          .pool_pages = size_pool(layout, weights, on_host * page, options, limits),
          .host_pages = on_host,
          .host_numa_node = options.host_numa_node,
          .weights = LoadPlan(weights, options),
          .kv_dtype = options.kv_dtype};
}

std::unique_ptr<Backend> make_backend(const ModelSpec& spec, const Weights& weights,
                                      const DeviceSettings& settings) {
  return load_model(std::make_unique<CpuDevice>(spec, settings), spec, weights);
}

}  // namespace reasoning_core::cpu
