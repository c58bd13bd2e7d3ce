// Moves a run's cursor out on an answer probe, and back again.
#pragma once

#include <span>

#include "cache/radix_tree.h"
#include "engine/sampling_run.h"

namespace reasoning_core {

// Extends the run's path by `tokens`, after which the run samples the probe's answer.
void leave_on_probe(RadixTree& cache, SamplingRun& run, std::span<const Token> tokens);
// Records what came of the probe, and takes the cursor home. Does nothing if the run is on no
// probe.
void return_from_probe(RadixTree& cache, SamplingRun& run);
// Lets go of SamplingRun::probed, if it is held.
void release_probed(RadixTree& cache, SamplingRun& run);

}  // namespace reasoning_core
