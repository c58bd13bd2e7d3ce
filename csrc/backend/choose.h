// Chooses between the CPU and a GPU, and loads the models there.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

// A draft model, an EAGLE-3 head or an MTP head that has been found but not yet loaded.
struct DraftCheckpoint {
  ModelSpec spec;
  Weights weights;
};

// The two backends share a device and threads, so they must take turns.
struct Backends {
  std::unique_ptr<Backend> target;
  // This is null if there is no draft checkpoint.
  std::unique_ptr<Backend> draft;
};

// Loads the models on `options.device`. A GPU is used only once it has passed the start-up check.
Backends choose_backends(const ModelSpec& spec, const Weights& weights,
                         const EngineOptions& options, const DraftCheckpoint* draft = nullptr);

}  // namespace reasoning_core
