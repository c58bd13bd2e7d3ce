#include "backend/cpu/cpu_backend.h"

#include <algorithm>

#include "backend/cpu/dispatch.h"
#include "backend/transformer.h"
#include "base/fail.h"

namespace reasoning_core::cpu {
namespace {

constexpr int kMaxThreads = 1024;
constexpr std::size_t kWorkingBytes = std::size_t{64} << 20;  // Activations, logits and the tree.
constexpr std::size_t kMaxPages = std::size_t{1} << 24;

std::size_t packed_bytes(const Weights& weights, Precision precision) {
  std::size_t total = 0;
  for (const Tensor* matrix : weights.matrices()) {
    const std::size_t count = matrix->bytes() / dtype_bytes(matrix->dtype);
    total += precision == Precision::kInt8 ? count + count / kScaleGroup * 2 : matrix->bytes();
  }
  return total;
}

int pool_pages(std::size_t page_bytes, std::size_t weight_bytes, const EngineOptions& options,
               const MachineLimits& limits) {
  const std::size_t needed = weight_bytes + kWorkingBytes;
  if (needed + 2 * page_bytes > limits.memory_bytes) {
    fail(ErrorCode::kCapacity, "the model needs ", format_bytes(needed + 2 * page_bytes),
         " of memory, but ", format_bytes(limits.memory_bytes),
         " is free. Use int8 weights or a smaller model.");
  }
  const std::size_t spare = limits.memory_bytes - needed;
  const std::size_t bytes = options.kv_cache_bytes.value_or(spare / 2);
  if (bytes > spare) {
    fail(ErrorCode::kCapacity, "kv_cache is ", format_bytes(bytes), ", but only ",
         format_bytes(spare), " is free beside the weights. Lower it, or leave it out.");
  }
  if (bytes < page_bytes) {
    fail(ErrorCode::kArgument, "kv_cache is ", format_bytes(bytes),
         ", but one page of this model takes ", format_bytes(page_bytes));
  }
  return static_cast<int>(std::min(bytes / page_bytes, kMaxPages));
}

}  // namespace

DeviceSettings settle_device(const ModelSpec& spec, const Weights& weights,
                             const EngineOptions& options, const MachineLimits& limits) {
  const int threads = options.threads.value_or(std::min(limits.cores, kMaxThreads));
  if (threads < 1 || threads > kMaxThreads) {
    fail(ErrorCode::kArgument, "threads must be from 1 to ", kMaxThreads, ", got ", threads);
  }
  return {.kernels = &chosen_kernels(),
          .threads = threads,
          .pool_pages = pool_pages(page_bytes(spec, options.kv_dtype),
                                   packed_bytes(weights, options.weights), options, limits),
          .weights = options.weights,
          .kv_dtype = options.kv_dtype,
          .while_loading = options.while_loading};
}

std::unique_ptr<Backend> make_backend(const ModelSpec& spec, const Weights& weights,
                                      const DeviceSettings& settings) {
  return std::make_unique<Transformer<CpuDevice>>(std::make_unique<CpuDevice>(spec, settings), spec,
                                                  weights);
}

}  // namespace reasoning_core::cpu
