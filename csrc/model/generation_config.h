#pragma once

#include <filesystem>

#include "reasoning_core/options.h"

namespace reasoning_core {

// Where generation_config.json is silent or missing, sampling is from the model's own
// distribution: a search needs children that differ.
SamplingOptions read_sampling_defaults(const std::filesystem::path& folder);

}  // namespace reasoning_core
