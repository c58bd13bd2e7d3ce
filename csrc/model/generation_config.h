#pragma once

#include <filesystem>

#include "reasoning_core/options.h"

namespace reasoning_core {

// Returns the default sampling options from the generation_config.json in `folder`. An option that
// the file omits, or every option if there is no file, is set to sample from the model's own
// distribution. The default is not greedy decoding, because a search needs children that differ.
SamplingOptions read_sampling_defaults(const std::filesystem::path& folder);

}  // namespace reasoning_core
