#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/device.h"
#include "base/machine.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core::cpu {

// Settles the kernels, the threads and the pool's size, and refuses what cannot fit.
DeviceSettings settle_device(const ModelSpec& spec, const Weights& weights,
                             const EngineOptions& options,
                             const MachineLimits& limits = read_machine_limits());

std::unique_ptr<Backend> make_backend(const ModelSpec& spec, const Weights& weights,
                                      const DeviceSettings& settings);

}  // namespace reasoning_core::cpu
