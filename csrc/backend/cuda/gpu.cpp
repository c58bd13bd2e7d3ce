#include "backend/cuda/gpu.h"

#include "backend/cuda/device.h"
#include "backend/layers/device_backend.h"
#include "base/fail.h"
#include "base/memory.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kOldestCapability = 80;

std::string version_text(int version) { return concat(version / 1000, ".", version % 1000 / 10); }

Survey explain(cudaError_t status) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return {{}, "no NVIDIA driver was found", false};
  }
  if (status == cudaErrorNoDevice) {
    return {{}, "the NVIDIA driver sees no GPU, or CUDA_VISIBLE_DEVICES hides it", false};
  }
  if (status == cudaErrorInsufficientDriver) {
    return {
        {},
        concat("the NVIDIA driver is for CUDA ", version_text(driver), ", and this build needs ",
               version_text(CUDART_VERSION), ". Update it, or build with an older nvcc"),
        true};
  }
  return {{}, "CUDA failed: " + describe_error(status), true};
}

Gpu describe(int ordinal, const cudaDeviceProp& properties) {
  const int capability = properties.major * 10 + properties.minor;
  // Each compiler has its own division, logarithm and sine.
  return {ordinal,
          properties.name,
          capability,
          concat("sm", capability, "-nvcc", version_text(CUDART_VERSION)),
          properties.multiProcessorCount,
          properties.totalGlobalMem,
          static_cast<int>(properties.sharedMemPerBlockOptin)};
}

void check_heads(const AttentionSpec& spec) {
  const auto require = [](const char* what, int size, int largest) {
    if (size <= largest) return;
    fail(ErrorCode::kDevice, "the model's ", what, " size is ", size, ", and the kernels take ",
         largest, " at most");
  };
  if (spec.latent_dim == 0) return;
  require("latent", spec.latent_dim, kLargestLatent);
  require("rotary", spec.head_dim - spec.latent_dim, kPaddedRotary);
}

// A model that cannot fit is refused before it is read.
void check_fits(const Gpu& gpu, const Weights& weights, Precision precision) {
  const std::size_t needed = LoadPlan(weights, {.weights = precision}).bytes(packed_bytes);
  const std::size_t room = free_memory();
  if (needed <= room) return;
  fail(ErrorCode::kCapacity, "the weights need ", format_bytes(needed), ", but the ", gpu.name,
       " has ", format_bytes(room), " free. ",
       advise_weights(weights, precision, packed_bytes, room),
       " device=\"cpu\" uses the host's memory.");
}

}  // namespace

Survey survey_gpus() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess || count == 0) {
    return explain(status == cudaSuccess ? cudaErrorNoDevice : status);
  }
  Survey survey;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    const cudaError_t status = cudaGetDeviceProperties(&properties, ordinal);
    if (status != cudaSuccess) return explain(status);
    survey.gpus.push_back(describe(ordinal, properties));
  }
  return survey;
}

void read_gpu_memory(int ordinal, const void* from, std::size_t bytes, void* out) {
  const CurrentGpu current(ordinal);
  check(cudaMemcpy(out, from, bytes, cudaMemcpyDeviceToHost), "reading a tensor from a GPU");
}

std::unique_ptr<Backend> make_backend(const Gpu& gpu, const ModelSpec& spec, const Weights& weights,
                                      const EngineOptions& options) {
  if (gpu.capability < kOldestCapability) {
    fail(ErrorCode::kDevice, "the ", gpu.name, " is sm_", gpu.capability,
         ", and the kernels need sm_", kOldestCapability, " or later");
  }
  for (const AttentionSpec* attention : spec.attentions()) check_heads(*attention);
  const CurrentGpu current(gpu.ordinal);
  check_fits(gpu, weights, options.weights);
  return load_model(std::make_unique<CudaDevice>(spec, settle_device(gpu, spec, weights, options)),
                    spec, weights);
}

}  // namespace reasoning_core::cuda
