#pragma once

#include <functional>

#include "base/digest.h"
#include "base/thread_pool.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

// Returns a digest of every tensor in the weights' inventory, and of every setting that changes
// what the model computes. Pages on disk and in a remote store are shared only between models with
// equal fingerprints. This reads all the weights, and calls `between_tensors`, which may be empty,
// on the caller's thread.
Digest fingerprint(const ModelSpec& spec, const Weights& weights, ThreadPool& pool,
                   const std::function<void()>& between_tensors);

}  // namespace reasoning_core
