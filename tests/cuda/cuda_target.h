#pragma once

#include "backend/cuda/device.h"
#include "backend/formats.h"
#include "backend/layers/device_backend.h"
#include "conformance.h"

namespace reasoning_core::test {

inline cuda::Gpu first_gpu() {
  const cuda::Survey survey = cuda::survey_gpus();
  REQUIRE_MESSAGE(!survey.gpus.empty(), survey.why_none);
  return survey.gpus.front();
}

// Each test program defines this. On the emulator, it installs a Hopper GPU.
cuda::Gpu newest_gpu();

// Tiny models would never reach the widest tiles or a second wave, so a `cramped` target pretends
// to have one multiprocessor, and room for one span at a time.
inline Target cuda_target(
    const std::string& name, bool cramped, const std::function<void()>& prepare = [] {}) {
  const auto make = [=](const ModelSpec& spec, const Weights& weights, const EngineOptions& options,
                        int pages) {
    prepare();
    cuda::DeviceSettings settings = cuda::settle_device(first_gpu(), spec, weights, options);
    settings.kv_cache_bytes = cuda::KvPages(spec, kv_format(options.kv_dtype)).page_bytes() * pages;
    settings.host_cache_bytes = options.host_cache_bytes.value_or(0);
    settings.gpu.multiprocessors = cramped ? 1 : 8;
    settings.wave_bytes = cramped ? 0 : 1 << 20;
    if (cramped) settings.step_rows = settings.batch = 1;
    return load_model(std::make_unique<cuda::CudaDevice>(spec, settings), spec, weights);
  };
  return {name + (cramped ? ", cramped" : ""), 2e-2, make};
}

}  // namespace reasoning_core::test
