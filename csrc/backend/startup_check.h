#pragma once

#include <functional>
#include <memory>

#include "backend/backend.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

using MakeBackend =
    std::function<std::unique_ptr<Backend>(const ModelSpec&, const Weights&, const EngineOptions&)>;

// Runs a tiny random model, with the heads and the precisions of the real one, on a backend and on
// the CPU. Throws kDevice unless they agree, and the backend agrees with itself to the bit however
// the rows are batched. `make` splits the model into so many shards.
void check_against_cpu(const MakeBackend& make, int shards, const ModelSpec& real,
                       const EngineOptions& options);

}  // namespace reasoning_core
