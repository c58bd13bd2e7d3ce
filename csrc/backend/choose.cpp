#include "backend/choose.h"

#include <charconv>
#include <functional>
#include <future>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/gpu.h"
#include "backend/startup_check.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "base/warn.h"

namespace reasoning_core {
namespace {

int gpu_ordinal(std::string_view device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (device == "auto" || device == "cuda") return 0;
  const char* end = device.data() + device.size();
  int ordinal = -1;
  if (!device.starts_with(kPrefix) ||
      std::from_chars(device.data() + kPrefix.size(), end, ordinal).ptr != end || ordinal < 0) {
    fail(ErrorCode::kArgument, R"(device must be "auto", "cpu", "cuda" or such as "cuda:1", got ")",
         device, "\"");
  }
  return ordinal;
}

std::unique_ptr<Backend> on_gpu(const cuda::Survey& survey, int ordinal, const ModelSpec& spec,
                                const Weights& weights, const EngineOptions& options) {
  if (survey.gpus.empty()) fail(ErrorCode::kDevice, survey.why_none);
  if (ordinal >= count_of(survey.gpus)) {
    fail(ErrorCode::kDevice, "the last GPU is cuda:", survey.gpus.size() - 1);
  }
  // On a GPU that seems this small, a tiny model takes the same kernels and paths as a large one.
  cuda::Gpu small = survey.gpus[ordinal];
  small.multiprocessors = 1;
  small.memory_bytes = 0;
  const MakeBackend make = std::bind_front(cuda::make_backend, small);
  try {
    // Steps make their GPU the thread's current one, which is not for us to do to the caller's.
    std::async(std::launch::async, [&] { check_against_cpu(make, spec, options); }).get();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInternal) throw;
    fail(ErrorCode::kDevice, "it failed the start-up check: ", error.what());
  }
  return cuda::make_backend(survey.gpus[ordinal], spec, weights, options);
}

// Null if the CPU is to be used.
std::unique_ptr<Backend> try_gpu(const ModelSpec& spec, const Weights& weights,
                                 const EngineOptions& options) {
  const int ordinal = gpu_ordinal(options.device);
  const bool optional = options.device == "auto";
  const cuda::Survey survey = cuda::survey_gpus();
  if (optional && survey.gpus.empty() && !survey.surprising) return nullptr;
  try {
    return on_gpu(survey, ordinal, spec, weights, options);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDevice) throw;
    if (!optional) {
      fail(ErrorCode::kDevice, "cannot use device \"", options.device, "\": ", error.what(),
           ". device=\"cpu\" runs without a GPU.");
    }
    or_stderr(options.on_warning)(concat("running on the CPU, since the GPU cannot be used: ",
                                         error.what(), ". device=\"cpu\" silences this."));
    return nullptr;
  }
}

}  // namespace

std::unique_ptr<Backend> choose_backend(const ModelSpec& spec, const Weights& weights,
                                        const EngineOptions& options) {
  if (options.device != "cpu") {
    if (auto backend = try_gpu(spec, weights, options)) return backend;
  }
  return cpu::make_backend(spec, weights, cpu::settle_device(spec, weights, options));
}

}  // namespace reasoning_core
