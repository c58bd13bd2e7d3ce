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
void check_fits(const std::vector<Gpu>& gpus, const Weights& weights, Precision precision) {
  const std::size_t needed = LoadPlan(weights, {.weights = precision}).bytes(packed_bytes);
  const std::size_t room = free_for_each(gpus) * gpus.size();
  if (needed <= room) return;
  fail(
      ErrorCode::kCapacity, "the weights need ", format_bytes(needed), ", but the ",
      gpus.size() == 1 ? gpus.front().name + " has " : concat(gpus.size(), " GPUs have "),
      format_bytes(room), " free. ", advise_weights(weights, precision, packed_bytes, room),
      R"( device="cuda:0,1" splits a model across GPUs, and device="cpu" uses the host's memory.)");
}

void check_gpu(const Gpu& gpu, const Gpu& first) {
  if (gpu.capability < kOldestCapability) {
    fail(ErrorCode::kDevice, "the ", gpu.name, " is sm_", gpu.capability,
         ", and the kernels need sm_", kOldestCapability, " or later");
  }
  if (gpu.arithmetic != first.arithmetic) {
    fail(ErrorCode::kDevice, "the ", gpu.name, " and the ", first.name,
         " round differently, so one model cannot be split across them");
  }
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

std::string why_not_split(const ModelSpec& spec, int shards) {
  if (shards > kMostShards)
    return concat("a model can be split across at most ", kMostShards, " GPUs");
  const std::optional<std::string> undivided = find_undivided(spec, shards);
  if (!undivided) return {};
  std::string counts = "1";
  for (int count = 2; count <= kMostShards; ++count) {
    if (!find_undivided(spec, count)) counts += concat(", ", count);
  }
  return concat("the model cannot be split across ", shards, " GPUs, since that does not divide ",
                *undivided, ". These counts would work: ", counts);
}

std::unique_ptr<Backend> make_backend(const std::vector<Gpu>& gpus, const ModelSpec& spec,
                                      const Weights& weights, const EngineOptions& options) {
  for (const Gpu& gpu : gpus) check_gpu(gpu, gpus.front());
  for (const AttentionSpec* attention : spec.attentions()) check_heads(*attention);
  if (const std::string why = why_not_split(spec, count_of(gpus)); !why.empty())
    fail(ErrorCode::kDevice, why);
  const CurrentGpu current(gpus.front().ordinal);
  check_fits(gpus, weights, options.weights);
  return load_model(std::make_unique<CudaDevice>(spec, settle_device(gpus, spec, weights, options)),
                    spec, weights);
}

}  // namespace reasoning_core::cuda
