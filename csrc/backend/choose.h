#pragma once

#include <memory>

#include "backend/backend.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

// Loads the model on `options.device`. A GPU is used only once it has passed the start-up check.
std::unique_ptr<Backend> choose_backend(const ModelSpec& spec, const Weights& weights,
                                        const EngineOptions& options);

}  // namespace reasoning_core
