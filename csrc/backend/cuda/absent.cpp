// A build without nvcc links this file in place of the CUDA backend. It reports that no GPU can be
// used, and why.
#include <filesystem>

#include "backend/cuda/gpu.h"
#include "base/fail.h"

namespace reasoning_core::cuda {

Survey survey_gpus() {
  return {
      {},
      "this build has no CUDA code. Install it again with nvcc (CUDA 12.5 or later) on the PATH",
      std::filesystem::exists("/dev/nvidiactl")};
}

void read_gpu_memory(int /*ordinal*/, const void* /*from*/, std::size_t /*bytes*/, void* /*out*/) {
  fail(ErrorCode::kDevice, "a tensor is on a GPU, but ", survey_gpus().why_none);
}

std::string why_not_split(const ModelSpec& /*spec*/, int /*shards*/) {
  return survey_gpus().why_none;
}

std::unique_ptr<Backend> make_backend(const std::vector<Gpu>& /*gpus*/, const ModelSpec& /*spec*/,
                                      const Weights& /*weights*/,
                                      const EngineOptions& /*options*/) {
  fail(ErrorCode::kDevice, survey_gpus().why_none);
}

}  // namespace reasoning_core::cuda
