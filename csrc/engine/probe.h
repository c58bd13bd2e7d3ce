// A job's moves through the cache on an answer probe.
#pragma once

#include <span>

#include "cache/radix_tree.h"
#include "engine/state.h"

namespace reasoning_core {

// The job goes through `tokens`, after which it samples.
void leave_on_probe(RadixTree& cache, Job& job, std::span<const Token> tokens);
// Records what came of the probe. Harmless if the job is on none.
void return_from_probe(RadixTree& cache, Job& job);
// Lets go of Job::probed, if it is held.
void release_probed(RadixTree& cache, Job& job);

}  // namespace reasoning_core
