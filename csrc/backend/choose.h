#pragma once

#include <memory>

#include "backend/backend.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

struct DraftCheckpoint {
  ModelSpec spec;
  Weights weights;
};

// They share a device and threads, so they must take turns.
struct Backends {
  std::unique_ptr<Backend> target;
  std::unique_ptr<Backend> draft;  // Null without one.
};

// Loads the models on `options.device`. A GPU is used only once it has passed the start-up check.
Backends choose_backends(const ModelSpec& spec, const Weights& weights,
                         const EngineOptions& options, const DraftCheckpoint* draft = nullptr);

}  // namespace reasoning_core
