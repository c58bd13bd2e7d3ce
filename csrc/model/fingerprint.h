#pragma once

#include <functional>

#include "base/digest.h"
#include "base/thread_pool.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

// Of every weight, and every setting that changes what the model computes. It reads all the
// weights, and calls `between_tensors`, which may be empty, on this thread.
Digest fingerprint(const ModelSpec& spec, const Weights& weights, ThreadPool& pool,
                   const std::function<void()>& between_tensors);

}  // namespace reasoning_core
