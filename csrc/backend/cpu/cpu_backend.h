// The CPU backend, as the rest of the core sees it.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/device.h"
#include "base/machine.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core::cpu {

// Chooses the kernels, the number of threads and the pool's size. Throws kCapacity if the model or
// the pool cannot fit the memory.
DeviceSettings settle_device(const ModelSpec& spec, const Weights& weights,
                             const EngineOptions& options,
                             const MachineLimits& limits = read_machine_limits());

std::unique_ptr<Backend> make_backend(const ModelSpec& spec, const Weights& weights,
                                      const DeviceSettings& settings);

}  // namespace reasoning_core::cpu
